# raytrain-jobs tune jobs/counting/shanghaitech-b-search.yaml data.root=path/to/part_B
# Short trials, in under 10 minutes on two cores. Figures: docs/search.md.
name: shanghaitech-b-search
task: counting
data:
  root: data/ShanghaiTech/part_B
  val_fraction: 0.04
  augment: {crop: 160, scale: [0.85, 1.25], overshoot: 0.6, blur_probability: 0.0, noise_probability: 0.0}
model: {backbone: resnet18.a1_in1k, stages: 3, decoder: [64], reduction: 8}
loss: {ot_weight: 0.02}
optimizer: {name: adamw, lr: 0.0001}
train: {steps: 360, batch_size: 4, validate_every: 40, ema: 0.95}
tune:
  trials: 10
  time_budget: 10m
  space:
    optimizer.lr: {log_uniform: [0.0001, 0.005]}
    loss.ot_weight: {log_uniform: [0.005, 0.1]}
