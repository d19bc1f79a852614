# raytrain-jobs train jobs/rendering/can-cpu.yaml data.root=path/to/can/colmap
# A walk around an object with a phone, posed by COLMAP, every eighth frame held out. Scores: docs/performance.md.
name: can-cpu
task: rendering
data:
  root: data/can/colmap
  scale: 0.15  # 108 x 192 from frames of 720 x 1280
model: {name: splats, budget: 20000, sh_degree: 1, dilation: 0.1, exposure: true, random_background: true}
train: {steps: 800, batch_size: 2, validate_every: 800}
run: {workers: auto}
