# raytrain-jobs train jobs/rendering/fox-cpu.yaml data.root=path/to/fox
# Photographs in instant-ngp's layout, every eighth held out, in a few minutes on two cores. Scores: docs/performance.md.
name: fox-cpu
task: rendering
data:
  root: data/fox
  scale: 1.0  # for images of 270 x 480; use 0.25 for the original 1080 x 1920
  near: 2.0  # nothing is closer to a camera, so no floaters form there
model: {name: grid, resolution: 32, growth: [[300, 64], [600, 110], [1000, 180]]}
loss: {distortion: 0.03}
train: {steps: 1800, batch_size: 4096, micro_batch_size: 2048, validate_every: 600}
run: {workers: auto}
