# raytrain-jobs train jobs/rendering/lego-cpu.yaml data.root=path/to/lego
# A Blender scene in a few minutes on two cores. Scores: docs/performance.md.
name: lego-cpu
task: rendering
data:
  root: data/lego
  scale: 0.5  # 200 x 200 from images of 400 x 400; use 0.25 for the original 800 x 800
model: {name: grid, resolution: 32, growth: [[150, 64], [400, 100], [800, 128]]}
train: {steps: 2000, batch_size: 4096, micro_batch_size: 2048, validate_every: 500}
run: {workers: auto}
