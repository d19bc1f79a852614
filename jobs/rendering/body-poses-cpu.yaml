# raytrain-jobs train jobs/rendering/body-poses-cpu.yaml data.root=path/to/walk
# A small Neural Body, tested on poses that it never saw (`eval --split test`). Scores: docs/performance.md.
name: body-poses-cpu
task: rendering
data:
  root: data/cesium_man/walk
  scale: 0.5
  train_cameras: [0, 2, 4, 6]
  frames: [0, 8]
  test_frames: [9, 11]
  val_frame_step: 1
  boundary_band: 0  # these masks are exact
  silhouette_share: 0.1  # the original half fattens so thin a figure
model:
  name: neural_body
  voxel_size: 0.01
  widths: [16, 16, 32, 32]
  layers: [0, 1, 1, 1]
  head_width: 64
  frame_code: 8
  samples: 72
  view_dependent: false  # the figure is unlit
  skip_empty: true
  supersampling: 2
loss: {distortion: 0.1}
optimizer: {name: adam, lr: 0.005, group_lr: {codes: 0.03}}
schedule: {name: exponential, unit: step, every: null, gamma: 0.05}
train: {steps: 1000, batch_size: 1536, micro_batch_size: 768, validate_every: 1000}
run: {workers: auto}
