# raytrain-jobs train jobs/counting/clip-ebc-vit.yaml data.root=path/to/part_A
# CLIP-EBC as published (Yiming-M/CLIP-EBC) for ShanghaiTech: a frozen CLIP ViT-B/16 with deep prompt tuning.
# For one GPU, with the [clip] extra. It has not been trained with this package: see docs/counting.md.
name: clip-ebc-vit
task: counting
data:
  root: data/ShanghaiTech/part_A
  augment: {crop: 224, scale: [1.0, 2.0]}
model:
  backbone: vit_base_patch16_clip_quickgelu_224.openai
  freeze_backbone: true
  prompt_tokens: 32
  head: clip
  text_encoder: ViT-B-16-quickgelu:openai
  reduction: 8
  bins: [[0, 0], [1, 1], [2, 2], [3, 3], [4, null]]
  window: 224
  window_overlap: 0.0
optimizer: {name: adam, lr: 1.0e-4, weight_decay: 1.0e-4}
# The original's warm-up falls to the rate from above.
schedule: {name: cosine_restarts, unit: epoch, warmup: 50, warmup_lr: 1.0e-3, period: 5, min_lr: 1.0e-7}
# Its epoch has two crops of each image: here, of the 270 or so that do not validate. Part B takes 45 steps.
train: {epochs: 2600, steps_per_epoch: 34, batch_size: 16, micro_batch_size: 16}
run: {workers: auto}
