"""Rebuilds a trained model from a weights file, for `eval` and `predict`."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from raytrain_jobs.config.loading import flatten, read_job
from raytrain_jobs.engine.hardware import local_cores, local_device, torch_threads
from raytrain_jobs.engine.seeding import restored_generators
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError
from raytrain_jobs.runs.folder import RunFolder
from raytrain_jobs.runs.recipe import stored_data_root
from raytrain_jobs.runs.weights import read_weights
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.tasks import build_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    run: RunFolder
    task: Task
    model: nn.Module
    step: int


@contextmanager
def trained_model(
    folder: str | os.PathLike[str], which: str, overrides: Sequence[str], data_keys: tuple[str, ...] = ()
) -> Iterator[Trained]:
    if which not in ("best", "last"):
        raise InputError(f"weights is {which!r}, but must be best or last.")
    run = RunFolder.at(folder)
    try:
        if not run.exists("") or run.is_file(""):
            raise InputError(f"{run.location} is not a folder; give a run folder, such as runs/NAME.")
        log.info("Run folder: %s", run.location)
        weights = read_weights(run, which)
    except OSError as error:
        raise InputError(f"Cannot read {run.location} ({error}); check the path and your access to it.") from error
    # The data may have moved since these weights were written. How the run was placed does not carry over.
    stored: dict[str, Any] = weights.job | {"run": {}}
    stored["data"]["root"] = stored_data_root(run) or stored["data"]["root"]
    task = build_task(read_job(stored, overrides))
    allowed = dict.fromkeys([*data_keys, *task.job.inference_keys, "run.gpu", "run.cpus"])
    for key in flatten(read_job({}, overrides)):
        if key not in allowed:
            raise InputError(f"{key} cannot be changed here; the keys that can are {', '.join(allowed)}.")
    settings = task.job.run
    device = local_device(settings.gpu)
    with restored_generators(device), torch_threads(local_cores() if settings.cpus == "auto" else settings.cpus):
        model = task.build_model(first_start=False)
        model.load_state_dict(weights.tensors)
        try:
            yield Trained(run, task, model.to(device).requires_grad_(False).eval(), weights.scores.step)
        except (RuntimeError, MemoryError) as error:
            raise explain_fault(error, task.job) from error


@contextmanager
def writing_into(out: str | os.PathLike[str]) -> Iterator[Path]:
    path = Path(out).expanduser().absolute()
    try:
        yield path
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error}); choose a place that can be written.") from error
