# raytrain-jobs train jobs/custom/detect.yaml data.root=path/to/BCCD
# A detector of blood cells, in a few minutes on a CPU: detect.py, beside this file. Scores: docs/extending.md.
task: detect:Detect
data: {root: data/BCCD, classes: [Platelets, RBC, WBC]}
model: {backbone: resnet18.a1_in1k}
optimizer: {name: adamw, lr: 0.001, weight_decay: 0.01}
schedule: {name: one_cycle, pct_start: 0.15}
train: {steps: 300, batch_size: 4, micro_batch_size: 2, validate_every: 100, precision: fp32, exact: true}
run: {workers: auto}
