# raytrain-jobs train jobs/rendering/zju-mocap.yaml data.root=path/to/CoreView_313
# The recipe of zju3dv/neuralbody at full size: 512 x 512, four training cameras, one frame and 1,024 rays a GPU.
name: zju-mocap
task: rendering
data:
  root: data/zju_mocap/CoreView_313
  format: zju_mocap
  scale: 0.5
  train_cameras: [0, 6, 12, 18]
  frames: [0, 59]
  val_frame_step: 30
model: {name: neural_body, voxel_size: 0.005, widths: [16, 32, 64, 128, 128], head_width: 256}
optimizer: {name: adam, lr: 5.0e-4}
schedule: {name: exponential, unit: epoch, every: 1000, gamma: 0.1}
train: {epochs: 400, steps_per_epoch: 500, batch_size: 1024, clip_value: 40, validate_every: 10000}
run: {workers: auto}
