# raytrain-jobs train jobs/segmentation/voc.yaml data.root=path/to/VOC2012
# The recipe of fcdl94/CodebaseSemSeg for Pascal VOC, on two GPUs of four images each.
# The original trains on the SBD-augmented masks, and synchronises batch norm (model.norm=sync).
name: voc
task: segmentation
seed: 42
data:
  root: data/VOC2012
  format: voc
  augment: {crop: 512, method: resized_crop, scale: [0.5, 2.0], flip: 0.5}
model: {architecture: deeplabv3, backbone: resnext101_32x8d.tv_in1k, output_stride: 8}
loss: {reduction: mean}
optimizer: {name: sgd, lr: 0.007, weight_decay: 1.0e-4}
schedule: {name: poly}
train: {epochs: 30, batch_size: 8, micro_batch_size: 4}
run: {workers: auto}
