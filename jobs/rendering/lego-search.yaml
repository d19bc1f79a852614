# raytrain-jobs tune jobs/rendering/lego-search.yaml data.root=path/to/lego
# Starts from a deliberately poor rate, in under 10 minutes on two cores. Figures: docs/search.md.
name: lego-search
task: rendering
data:
  root: data/lego
  scale: 0.25  # 100 x 100 from images of 400 x 400
model: {name: grid, resolution: 32, growth: [[150, 56], [300, 80]]}
optimizer: {lr: 0.005}
train: {steps: 500, batch_size: 1024, validate_every: 50}
tune:
  trials: 24
  reduction_factor: 4
  time_budget: 10m
  space:
    optimizer.lr: {log_uniform: [0.002, 2.0]}
    schedule.gamma: {log_uniform: [0.03, 1.0]}
