# raytrain-jobs train jobs/counting/bccd-cpu.yaml data.root=path/to/BCCD
# Red cells, white cells and platelets, counted apart by one model, in a few minutes on a CPU. Scores: docs/counting.md.
name: bccd-cpu
task: counting
data:
  root: data/BCCD
  by_category: true
  match_radius: 32  # a red cell is about 100 pixels wide, and a platelet 40
  augment: {crop: 448, scale: [0.95, 1.07], overshoot: 0.5, blur_probability: 0.0, noise_probability: 0.0}
model: {backbone: resnet18.a1_in1k, stages: 3, decoder: [64, 64], downscale: 4, reduction: 32, whole_counts: true}
loss: {ot_weight: 0.0, count_weight: 6.0}
optimizer: {name: adamw, lr: 0.001, weight_decay: 0.01}
schedule: {name: cosine, warmup: 20}
train: {steps: 1500, batch_size: 8, micro_batch_size: 4, validate_every: 1500, ema: 0.99}
run: {workers: auto}
