# raytrain-jobs train jobs/counting/shanghaitech-b-cpu.yaml data.root=path/to/part_B
# ShanghaiTech B with DACE and DM-Count in about 13 CPU-minutes with bf16. Scores: docs/performance.md.
# The other heads: model.head=regression, and model.head=zip loss={}.
name: shanghaitech-b-cpu
task: counting
data:
  root: data/ShanghaiTech/part_B
  augment:
    {crop: 192, scale: [0.85, 1.25], overshoot: 0.6, near_points: 0.3, blur_probability: 0.0, noise_probability: 0.0}
model: {backbone: resnet18.a1_in1k, stages: 4, trainable_blocks: 4, pyramid: 64, decoder: [64], reduction: 8}
loss: {ot_weight: 0.02, count_weight: 2.0}  # the transport gradient grows as crops get smaller
optimizer: {name: adamw, lr: 0.001, weight_decay: 0.01}
schedule: {name: cosine, warmup: 40}
# It validates only at the end: a few images are too noisy to pick among earlier weights.
train: {steps: 3200, batch_size: 8, micro_batch_size: 4, validate_every: 3200, ema: 0.995}
run: {workers: auto}
