# raytrain-jobs train jobs/custom/classify.yaml data.root=path/to/photos
# A task of your own: classify.py, beside this file. `drill`, `tune` and `submit` take it too.
task: classify:Classify
data: {root: data/photos, size: 224}
model: {backbone: resnet18}
optimizer: {name: adamw, lr: 0.001}
train: {epochs: 10, batch_size: 32, micro_batch_size: 16}
run: {workers: auto}
tune:
  trials: 6
  space:
    optimizer.lr: {log_uniform: [1.0e-4, 1.0e-2]}
