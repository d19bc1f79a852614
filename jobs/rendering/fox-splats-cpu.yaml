# raytrain-jobs train jobs/rendering/fox-splats-cpu.yaml data.root=path/to/fox
# Photographs with a distorting lens and no 3D points, as Gaussian splats. Scores: docs/performance.md.
name: fox-splats-cpu
task: rendering
data:
  root: data/fox
  scale: 1.0  # for images of 270 x 480; use 0.25 for the original 1080 x 1920
model: {name: splats, budget: 30000, sh_degree: 1, random_background: true}
train: {steps: 1000, batch_size: 2, validate_every: 1000}
run: {workers: auto}
