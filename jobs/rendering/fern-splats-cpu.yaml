# raytrain-jobs train jobs/rendering/fern-splats-cpu.yaml data.root=path/to/fern
# A forward-facing capture as Gaussian splats, from its COLMAP model. Scores: docs/performance.md.
name: fern-splats-cpu
task: rendering
data:
  root: data/fern
  scale: 1.0  # for images of 504 x 378; use 0.125 for the original 4032 x 3024
model: {name: splats, budget: 40000, sh_degree: 1, exposure: true, random_background: true}
train: {steps: 600, batch_size: 2, validate_every: 600}
run: {workers: auto}
