# raytrain-jobs tune jobs/segmentation/camvid-search.yaml data.root=path/to/CamVid
# Short trials, in under 10 minutes on two cores. Figures: docs/search.md.
name: camvid-search
task: segmentation
data:
  root: data/CamVid
  val_fraction: 0.04  # a few frames, so that validating does not outlast training
  augment: {crop: 128, method: scale_crop, scale: [0.75, 1.5]}
model:
  architecture: fpn
  backbone: resnet18.a1_in1k
  options: {decoder_pyramid_channels: 64, decoder_segmentation_channels: 64, decoder_dropout: 0.0}
optimizer: {name: adamw, lr: 0.0001}
train: {steps: 180, batch_size: 4, validate_every: 20}
tune:
  trials: 10
  time_budget: 10m
  space:
    optimizer.lr: {log_uniform: [0.0001, 0.01]}
    loss.dice: {choice: [0.0, 0.5]}
