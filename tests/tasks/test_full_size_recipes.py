"""Counting's are in its test_clip.py."""

import pytest
import torch

from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.optimizers import build_optimizer, optimized_parameters
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from tests.support import REPOSITORY

# The tiny figure is two metres wide, so it gets larger voxels.
PERSON = "train.batch_size=16 model.voxel_size=0.04 data.frames=[0,1]"
RECIPES = {
    "segmentation/voc": ("segmentation", "data.format=auto model.pretrained=false data.augment.crop=32"),
    "rendering/blender": ("nerf", "train.batch_size=16"),
    "rendering/zju-mocap": ("body", f"{PERSON} data.train_cameras=[0,2]"),
    "rendering/people-snapshot": ("monocular", PERSON),
    "rendering/splats": ("splats", "data.scale=1 model.budget=4000"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_it_takes_a_step(tiny_data, name):
    data, overrides = RECIPES[name]
    job = read_job(REPOSITORY / f"jobs/{name}.yaml", [f"data.root={tiny_data(data)}", *overrides.split()])
    task = resolve_job(build_task(job))
    model, samples = task.training.build_model(first_start=True).train(), task.data.training_samples()
    optimizer = build_optimizer(task.job, task.training.parameter_groups(model))
    batch = task.data.collate([samples.load(index) for index in range(task.data.samples_per_micro_batch)])
    before = (first := optimized_parameters(optimizer)[0]).detach().clone()
    task.training.step(model, batch).loss.backward()
    optimizer.step()
    assert first.isfinite().all() and first.grad.any() and not torch.equal(first, before)
