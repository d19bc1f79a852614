# raytrain-jobs train jobs/segmentation/camvid-cpu.yaml data.root=path/to/CamVid
# CamVid (SegNet edition) in under 10 minutes on two cores. Scores: docs/performance.md.
name: camvid-cpu
task: segmentation
data:
  root: data/CamVid
  augment: {crop: 224, method: scale_crop, scale: [0.75, 1.5], color_jitter: 0.2}
model:
  architecture: fpn
  backbone: resnet18.a1_in1k
  options: {decoder_pyramid_channels: 64, decoder_segmentation_channels: 64, decoder_dropout: 0.0}
loss: {dice: 0.5}
optimizer: {name: adamw, lr: 0.002, group_lr: {body: 0.001}, weight_decay: 0.01}
schedule: {name: poly, warmup: 50}
train: {steps: 900, batch_size: 8, micro_batch_size: 4, validate_every: 300}
run: {workers: auto}
