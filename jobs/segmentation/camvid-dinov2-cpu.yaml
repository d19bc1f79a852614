# raytrain-jobs train jobs/segmentation/camvid-dinov2-cpu.yaml data.root=path/to/CamVid
# CamVid (SegNet edition) on DINOv2-small, in about 20 CPU-minutes. Scores: docs/performance.md.
name: camvid-dinov2-cpu
task: segmentation
data:
  root: data/CamVid
  augment: {crop: 224, method: scale_crop, scale: [1.0, 1.6], rare_class_sampling: 0.5, color_jitter: 0.2}
model:
  architecture: conv
  backbone: facebook/dinov2-small
  head_channels: 64
  trainable_blocks: 4
  scales: [1.25, 1.75]  # test-time augmentation, enlarged so that a pedestrian fills more of a patch
loss: {dice: 1.0, class_weights: [1, 1, 3, 1, 1, 1, 2, 1.5, 1, 2, 2]}
optimizer: {name: adamw, lr: 0.0015, group_lr: {body: 0.0001}}
schedule: {name: poly, warmup: 20}
train: {steps: 640, batch_size: 4, micro_batch_size: 2, validate_every: 640}
run: {workers: auto}
