# raytrain-jobs train jobs/custom/moved.yaml data.root=path/to/photos
# plain_script.py as a job: see docs/moving-a-script.md.
task: moved:Photos
data: {root: data/photos}
model: {options: {classes: 2}}
optimizer: {factory: "moved:optimizer", lr: 0.002}
schedule: {factory: "moved:scheduler"}
train: {epochs: 10, batch_size: 8, micro_batch_size: 8, precision: fp32}
