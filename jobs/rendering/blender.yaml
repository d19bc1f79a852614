# raytrain-jobs train jobs/rendering/blender.yaml data.root=path/to/nerf_synthetic/lego
# The NeRF baseline on a Blender scene at full size, for one GPU: 200,000 steps of 1,024 rays.
name: blender
task: rendering
data: {root: data/nerf_synthetic/lego, format: blender}
model: {name: nerf, width: 256, depth: 8, samples: 64, fine_samples: 128}
optimizer: {name: adam, lr: 5.0e-4}
schedule: {name: exponential, unit: epoch, every: 1000, gamma: 0.1}
train: {epochs: 400, steps_per_epoch: 500, batch_size: 1024, clip_value: 40, validate_every: 50000}
run: {workers: auto}
