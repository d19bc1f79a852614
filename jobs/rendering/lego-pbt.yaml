# raytrain-jobs tune jobs/rendering/lego-pbt.yaml data.root=path/to/lego
# lego-search.yaml's job and space under population-based training, for about as many steps. Figures: docs/search.md.
name: lego-pbt
task: rendering
data:
  root: data/lego
  scale: 0.25  # 100 x 100 from images of 400 x 400
model: {name: grid, resolution: 32, growth: [[150, 56], [300, 80]]}
optimizer: {lr: 0.005}
train: {steps: 500, batch_size: 1024, validate_every: 50}
tune:
  scheduler: pbt
  trials: 10
  space:
    optimizer.lr: {log_uniform: [0.002, 2.0]}
    schedule.gamma: {log_uniform: [0.03, 1.0]}
