"""What the split into data, training and predictor promises."""

import subprocess
import sys

import pytest
import torch

from raytrain_jobs.commands.trained_models import open_model
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from tests.support import TINY_JOBS

_MISTYPED = """
import sys
from raytrain_jobs import InputError
from raytrain_jobs.tasks import build_task
for task in ("counting", "rendering", "segmentation"):
    try:
        build_task({"task": task, "data": {"root": "."}, "train": {"epoch": 1}})
    except InputError as error:
        print(error)
print(sorted({"torch", "ray"} & sys.modules.keys()))
"""


def test_a_mistyped_key_is_found_without_torch():
    *errors, loaded = subprocess.check_output([sys.executable, "-c", _MISTYPED], text=True).splitlines()
    assert errors == ["train.epoch (set to 1) is not a job key; did you mean train.epochs?"] * 3
    assert loaded == "[]"


@pytest.mark.parametrize("name", TINY_JOBS)
def test_resolving_gives_a_new_job_whatever_was_asked_before(tiny_job, name):
    task, used = build_task(tiny_job(name)), build_task(tiny_job(name))
    written = task.job.model_dump()
    resolved = resolve_job(task)
    assert task.job.model_dump() == written
    assert resolved.job is not task.job
    used.data.suggest()
    resolve_job(used).data.check()
    assert resolve_job(used).job == resolve_job(resolved).job == resolved.job


@pytest.mark.parametrize("name", ["segmentation", "counting", "custom"])
def test_a_batch_is_predicted_as_its_images_are_one_by_one(trained, name):
    predictor = open_model(trained(name), "best", [], refuse_code=False).predictor()
    images = torch.randint(256, (2, 3, 40, 56), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    images[1] //= 4
    together, apart = predictor.predict_batch(images), [predictor.predict_batch(one[None])[0] for one in images]
    for found, expected in zip(together, apart, strict=True):
        assert found.pop("class", None) == expected.pop("class", None)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-3)
