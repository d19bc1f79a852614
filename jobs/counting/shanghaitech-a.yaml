# raytrain-jobs train jobs/counting/shanghaitech-a.yaml data.root=path/to/part_A
# The recipe of Yiming-M/CLIP-EBC for ShanghaiTech part A: VGG-19, blockwise classification, DACE with DM-Count.
# For one GPU. A tenth of the training images picks the best weights.
name: shanghaitech-a
task: counting
data:
  root: data/ShanghaiTech/part_A
  augment: {crop: 448, scale: [1.0, 2.0]}
model:
  backbone: vgg19.tv_in1k
  reduction: 8
  bins: [[0, 0], [1, 1], [2, 2], [3, 3], [4, null]]
optimizer: {name: adam, lr: 1.0e-4, weight_decay: 1.0e-4}
schedule: {name: cosine_restarts, unit: epoch, warmup: 50, warmup_lr: 1.0e-6, period: 5, min_lr: 1.0e-7}
train: {epochs: 2600, batch_size: 8, micro_batch_size: 8}
run: {workers: auto}
