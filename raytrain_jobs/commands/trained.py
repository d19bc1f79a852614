"""Rebuilds a trained model from a weights file."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from raytrain_jobs.config.loading import read_job, set_value
from raytrain_jobs.config.own_code import CODE_KEYS
from raytrain_jobs.config.section import flatten
from raytrain_jobs.console.tables import printable
from raytrain_jobs.engine.hardware import local_cores, local_device, torch_threads
from raytrain_jobs.engine.seeding import restored_generators
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.recipe import stored_values
from raytrain_jobs.storage.search import best_run
from raytrain_jobs.storage.weights import Weights, parse_weights, read_weights
from raytrain_jobs.tasks import TASK_NAMES, build_task

log = logging.getLogger(__name__)
_ALWAYS_ALLOWED = ("run.gpu", "run.cpus", "run.code")


@dataclass(frozen=True)
class Trained:
    run: RunFolder
    """The run folder, or the one weights file."""
    task: Task
    weights: Weights

    def model(self) -> nn.Module:
        return restore_model(self.task, self.weights.tensors)


def restore_model(task: Task, tensors: dict[str, Tensor]) -> nn.Module:
    device = local_device(task.job.run.gpu)
    with restored_generators(device):
        model = task.build_model(first_start=False)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"The weights do not fit the model; restore the code that trained them. {error}") from error
    return model.to(device).requires_grad_(False).eval()


def read_trained(
    location: str | os.PathLike[str],
    which: str,
    overrides: Sequence[str],
    refuse_code: bool,
    more_keys: tuple[str, ...] = (),
    factories: tuple[str, ...] = (),
) -> Trained:
    """From a run folder, a search's folder or a weights file.

    `more_keys` may be overridden beside those for inference. `factories` are called beside the model's.
    """
    if which not in ("best", "last"):
        raise InputError(f"weights is {which!r}, but must be best or last.")
    run = RunFolder.at(location)
    try:
        if not run.exists(""):
            raise InputError(f"{run.location} is not a folder; give a run folder, such as runs/NAME.")
        if run.is_file(""):
            weights, latest = parse_weights(run.read(""), str(run.location)), {}
        else:
            run = best_run(run)
            log.info("Run folder: %s", run.location)
            weights, latest = read_weights(run, which), flatten(stored_values(run))
    except OSError as error:
        raise InputError(f"Cannot read {run.location} ({error}); check the path and your access to it.") from error
    # The data and the code may have moved since these weights were written. How the run was placed does not carry over.
    stored: dict[str, Any] = weights.job | {"run": {}, "tune": {}}
    for key in ("data.root", "run.code"):
        set_value(stored, key, latest.get(key) or flatten(weights.job).get(key, []))
    if not weights.is_intact:
        log.warning("The weights in %s have been edited or damaged since the run wrote them.", run.location)
    values = read_job(stored, overrides)
    _name_code(run, values, factories, refuse_code)
    task = build_task(values)
    allowed = dict.fromkeys([*more_keys, *task.job.inference_keys, *_ALWAYS_ALLOWED])
    for key in flatten(read_job({}, overrides)):
        if key not in allowed:
            raise InputError(f"{key} cannot be changed here; the keys that can are {', '.join(allowed)}.")
    return Trained(run, task, weights)


def _name_code(run: RunFolder, values: dict[str, Any], factories: tuple[str, ...], refuse: bool) -> None:
    """People trust a safetensors file to run no code. A task of the user's own may call any factory."""
    flat = flatten(values)
    keys = ("model.factory", *factories) if flat.get("task") in TASK_NAMES else CODE_KEYS
    if not (named := ", ".join(f"{key} {flat[key]!r}" for key in keys if flat.get(key))):
        return
    if refuse:
        raise InputError(
            f"{run.location} names Python code: {named}. Nothing was imported. "
            "If you trust that code, leave out --refuse-code (in Python, refuse_code)."
        )
    folders = f", also looking in {flat['run.code']}" if flat.get("run.code") else ""
    log.warning("%s", printable(f"Importing the Python code that {run.location} names{folders}: {named}."))


@contextmanager
def inferring(task: Task) -> Iterator[None]:
    settings = task.job.run
    with (
        restored_generators(local_device(settings.gpu)),
        torch_threads(local_cores() if settings.cpus == "auto" else settings.cpus),
    ):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            raise explain_fault(error, task.job) from error
