# raytrain-jobs train jobs/counting/clip-ebc-resnet.yaml data.root=path/to/part_A
# CLIP-EBC as published (Yiming-M/CLIP-EBC) for ShanghaiTech: CLIP's ResNet-50, trained whole.
# For one GPU, with the [clip] extra. It has not been trained with this package: see docs/counting.md.
name: clip-ebc-resnet
task: counting
data:
  root: data/ShanghaiTech/part_A
  augment: {crop: 448, scale: [1.0, 2.0]}
model:
  backbone: resnet50_clip.openai
  head: clip
  text_encoder: RN50-quickgelu:openai
  reduction: 8
  bins: [[0, 0], [1, 1], [2, 2], [3, 3], [4, null]]
optimizer: {name: adam, lr: 1.0e-4, weight_decay: 1.0e-4}
schedule: {name: cosine_restarts, unit: epoch, warmup: 50, warmup_lr: 1.0e-6, period: 5, min_lr: 1.0e-7}
train: {epochs: 2600, batch_size: 8, micro_batch_size: 8}
run: {workers: auto}
