# raytrain-jobs train jobs/rendering/fern-cpu.yaml data.root=path/to/fern
# A forward-facing capture, from its COLMAP model or with data.format=llff. Scores: docs/performance.md.
name: fern-cpu
task: rendering
data:
  root: data/fern
  scale: 1.0  # for images of 504 x 378; use 0.125 for the original 4032 x 3024
model: {name: grid, resolution: 32, growth: [[200, 64], [400, 110]]}
loss: {distortion: 0.01}
train: {steps: 700, batch_size: 4096, micro_batch_size: 2048, validate_every: 700}
run: {workers: auto}
