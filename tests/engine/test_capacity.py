"""On a CPU. tests/gpu has the search on a device that runs out of memory."""

import random

import pytest
import torch
from torch import nn

from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine import capacity
from raytrain_jobs.engine.capacity import measure_capacity
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.engine.worker import torch_threads
from raytrain_jobs.tasks import build_task
from tests.toy import ToyTask

CPU, MIB = torch.device("cpu"), 2**20


@pytest.fixture(autouse=True)
def _one_thread():
    with torch_threads(1):
        yield


class Hungry(ToyTask):
    """A step holds 4 MiB a sample, and little else."""

    sizes = None

    def build_model(self, first_start):
        return nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))

    def parameter_groups(self, model):
        return {"body": model.parameters()}

    def step(self, model, batch):
        if self.sizes is not None:
            self.sizes.add(len(batch["x"]))
        return super().step(lambda inputs: model(inputs) + inputs.new_empty(len(inputs), MIB)[:, 0].zero_(), batch)


def hungry(job, micro_batch_size):
    sizes = ("train.batch_size=24", f"train.micro_batch_size={micro_batch_size}")
    task = resolve_job(build_task(read_job(job, [f"task={__name__}:Hungry", *sizes])))
    task.training.sizes = set()
    return task


@pytest.mark.parametrize(("available_mib", "largest"), [(1000, 24), (50, 8), (25, 4)])
def test_the_largest_micro_batch_is_extrapolated_from_the_jobs_own(toy_job, monkeypatch, available_mib, largest):
    monkeypatch.setattr(capacity, "available_host_bytes", lambda: available_mib * MIB)
    found = measure_capacity(task := hungry(toy_job, 4), CPU)
    assert (found.largest_micro_batch_size, found.is_estimate) == (largest, True)
    assert found.peak_memory_bytes == pytest.approx(16 * MIB, rel=0.01)
    assert found.step_seconds > 0
    assert task.training.sizes == {1, 4}


@pytest.mark.parametrize(("available_mib", "largest", "tried"), [(18, 3, {1, 3}), (3, None, {1})])
def test_a_size_that_would_not_fit_is_never_tried(toy_job, monkeypatch, available_mib, largest, tried):
    monkeypatch.setattr(capacity, "available_host_bytes", lambda: available_mib * MIB)
    found = measure_capacity(task := hungry(toy_job, 12), CPU)
    assert found == capacity.Capacity(None, None, largest, is_estimate=True)
    assert task.training.sizes == tried


def test_a_container_limits_the_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text(f"anon {30 * MIB}\nfile {50 * MIB}\n")
    (tmp_path / "memory.max").write_text(f"{100 * MIB}\n")
    assert capacity.available_host_bytes() == 70 * MIB
    (tmp_path / "memory.max").write_text("max\n")
    assert capacity.available_host_bytes() > 100 * MIB


@pytest.mark.parametrize("name", ["custom", "counting", "rendering", "body"])
@pytest.mark.slow
def test_measuring_leaves_no_trace(tiny_job, tmp_path, name):
    task = resolve_job(build_task(read_job(tiny_job(name), ["train.precision=auto"])))

    def all_state():
        return task.job.model_dump(), task.data.job.model_dump(), torch.get_rng_state().tolist(), random.getstate()

    before, found = all_state(), measure_capacity(task, CPU)
    assert all_state() == before
    assert not (tmp_path / "runs").exists()
    assert found.largest_micro_batch_size == task.job.train.batch_size
    assert found.peak_memory_bytes > sum(p.nbytes for p in task.training.build_model(True).parameters())
