# raytrain-jobs train jobs/rendering/people-snapshot.yaml data.root=path/to/female-3-casual
# Neural Body at full size, from one camera. The frames after 229 validate. Untrained: no GPU was tried.
name: people-snapshot
task: rendering
data:
  root: data/people_snapshot/female-3-casual
  format: people_snapshot
  frames: [0, 229]
model: {name: neural_body}
train: {epochs: 400, batch_size: 1024, validate_every: 10000}
run: {workers: auto}
