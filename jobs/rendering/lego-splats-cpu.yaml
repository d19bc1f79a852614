# raytrain-jobs train jobs/rendering/lego-splats-cpu.yaml data.root=path/to/lego
# A Blender scene as Gaussian splats, in a few minutes on two cores. Scores: docs/performance.md.
name: lego-splats-cpu
task: rendering
data:
  root: data/lego
  scale: 0.5  # 200 x 200 from images of 400 x 400; use 0.25 for the original 800 x 800
model: {name: splats, budget: 30000, sh_degree: 2, dilation: 0.1}
optimizer: {lr: 0.0006}
train: {steps: 3000, batch_size: 2, validate_every: 1000}
run: {workers: auto}
