# raytrain-jobs train jobs/rendering/splats.yaml data.root=path/to/garden
# The published MCMC recipe for a Mip-NeRF 360 scene, on one GPU with the [gsplat] extra. Untrained: no GPU was tried.
name: splats
task: rendering
data:
  root: data/garden
  scale: 0.25
model: {name: splats, budget: 1000000, sh_degree: 3, densify_until: 0.83, noise: 500000, means_decay: 0.01}
loss: {ssim: 0.2, opacity: 0.01, scale: 0.01}
optimizer:
  group_lr: {means: 0.00016, scales: 0.005, rotations: 0.001, opacities: 0.05, colours: 0.0025, harmonics: 0.000125}
train: {steps: 30000, batch_size: 1, validate_every: 5000}
run: {workers: auto}
