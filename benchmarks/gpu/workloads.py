"""A small job to check and a full-sized one to time, for each task and field, with their generated data."""

import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks import jobs
from benchmarks.measure import Setting
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.loop import train
from raytrain_jobs.engine.run_setup import open_run, resolve_job
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.runtime.in_process import InProcessWorker
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.counting import demo as counting_demo
from raytrain_jobs.tasks.rendering import demo as rendering_demo
from raytrain_jobs.tasks.segmentation import demo as segmentation_demo
from tests.person import write_person

NAMES = ("segmentation", "counting", "grid", "nerf", "neural_body")
_TASKS = {name: name if name in ("segmentation", "counting") else "rendering" for name in (*NAMES, "splats")}
_WRITERS = {
    "splats": partial(rendering_demo.write_data, train_count=16, val_count=2, side=32),
    "segmentation": partial(segmentation_demo.write_data, train_count=32, val_count=6),
    "counting": partial(counting_demo.write_data, train_count=32, val_count=4),
    "grid": partial(rendering_demo.write_data, train_count=16, val_count=2, side=32),
    "nerf": partial(rendering_demo.write_data, train_count=16, val_count=2, side=32),
    "neural_body": write_person,
}
_IMAGES, _RAYS = (f"train={{batch_size: {2 * size}, micro_batch_size: {size}}}" for size in (4, 256))
_SMALL = {
    "splats": ("train.batch_size=2", "model={name: splats, budget: 400}"),
    "segmentation": (
        *(_IMAGES, "data.augment.crop=64", "optimizer={name: adamw, lr: 0.005}"),
        "model={backbone: test_resnet, pretrained: false, head_channels: 16}",
    ),
    "counting": (
        *(_IMAGES, "data.augment.crop=64", "data.augment.scale=[0.9,1.1]", "optimizer={name: adam, lr: 0.005}"),
        "model={backbone: test_resnet, pretrained: false, stages: 3, decoder: [16]}",
    ),
    "grid": (_RAYS, "optimizer.lr=0.3", "model={name: grid, resolution: 12, growth: [[30, 20]]}"),
    "nerf": (_RAYS, "optimizer.lr=0.005", "model={name: nerf, width: 32, depth: 6, samples: 24, fine_samples: 16}"),
    "neural_body": (
        *(_RAYS, "optimizer.lr=0.01"),
        "model={name: neural_body, voxel_size: 0.06, widths: [8, 8, 8], head_width: 16, samples: 24, skip_empty: true}",
    ),
}
_FULL = {
    "segmentation": ("train.batch_size=8", "data.augment.crop=448", "model={backbone: resnet50, pretrained: false}"),
    "counting": ("train.batch_size=8", "data.augment.crop=448", "model.pretrained=false"),
    "grid": ("train.batch_size=4096", "model={name: grid, resolution: 100, growth: []}"),
    "nerf": ("train.batch_size=1024", "model.name=nerf"),
    "neural_body": ("train.batch_size=1024", "model={name: neural_body, voxel_size: 0.01}"),
}


@dataclass(frozen=True)
class Bench:
    folder: Path
    is_short: bool
    in_each_rank: Callable[[], AbstractContextManager]

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def small_job(self, name: str, *overrides: str) -> dict:
        """Two micro-batches a step, and a new run each time."""
        usual = ("train.steps=8", "run.log_every=1", "run.cpus=1", f"run.loader_processes={2 - self.is_short}")
        return self._job(name, _small_data(self.folder, name), *_SMALL[name], *usual, *overrides)

    def full_job(self, name: str, *overrides: str) -> dict:
        """The task's own model and precision, in one micro-batch."""
        setting = Setting(self.folder, torch.device("cpu"), 1, None, None)
        with_larger_images = {"segmentation": jobs.segmentation_job, "counting": jobs.counting_job}.get(name)
        root = with_larger_images(setting)["data"]["root"] if with_larger_images else _small_data(self.folder, name)
        whole = _FULL[name][0].replace("batch_size", "micro_batch_size")
        return self._job(name, root, *_FULL[name], whole, "train.steps=8", *overrides)

    def _job(self, name: str, root: Path | str, *overrides: str) -> dict:
        run = {"workers": 0, "gpu": True, "storage": str(self.folder / "runs"), "previews": 1}
        job = {"name": f"{name}-{uuid.uuid4().hex[:8]}", "task": _TASKS[name], "data": {"root": str(root)}, "run": run}
        return read_job(job, [*overrides, "train.validate_every=1000000", "schedule={name: constant}"])


@cache
def _small_data(folder: Path, name: str) -> Path:
    _WRITERS[name](folder / name)
    return folder / name


def resolved(job: dict) -> TaskParts:
    return resolve_job(build_task(job))


def run_folder(task: TaskParts) -> RunFolder:
    return RunFolder.at(task.job.run.storage).child(task.job.name)


def opened(job: dict) -> TaskParts:
    """With its run folder ready for `run_loop`."""
    task = resolved(job)
    return open_run(task, run_folder(task))


def run_loop(task: TaskParts, callbacks: Sequence[Callback] = (), rank: int = 0, ranks: int = 1) -> None:
    worker = InProcessWorker(task.job.run, run_folder(task), lambda event: None, threading.Event())
    worker.rank, worker.world_size = rank, ranks
    train(task, worker, run_folder(task), callbacks)
