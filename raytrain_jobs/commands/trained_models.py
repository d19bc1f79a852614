"""`export` and `load`, and the loading of a model, which `eval` and `predict` share."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raytrain_jobs.commands.guard import command, reading, writing_into
from raytrain_jobs.config.job import PLACEMENT_KEYS
from raytrain_jobs.config.loading import read_job, set_value
from raytrain_jobs.config.own_code import CODE_KEYS, references
from raytrain_jobs.config.section import flatten
from raytrain_jobs.console.progress import counted, progress_console, quietly
from raytrain_jobs.console.text import printable
from raytrain_jobs.engine.kernels import tf32
from raytrain_jobs.engine.sampling import restored_generators
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import local_device, torch_threads
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.predictor import Predictor
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import best_run
from raytrain_jobs.storage.stored import stored_values
from raytrain_jobs.storage.weights import Weights, parse_weights, read_weights
from raytrain_jobs.tasks import build_predictor, build_task

log = logging.getLogger(__name__)

_ALWAYS_ALLOWED = ("run.gpu", "run.cpus", "run.code", "run.disk_cache_mb")
WORKER_KEYS = tuple(f"run.{key}" for key in ("address", "queue_timeout", "retries", *PLACEMENT_KEYS))


@dataclass(frozen=True)
class StoredModel:
    run: RunFolder
    """The run folder, or the one weights file."""
    task: TaskParts
    weights: Weights

    def predictor(self) -> Predictor:
        return build_predictor(self.task, self.weights.tensors)

    def without_gpu(self) -> "StoredModel":
        """For a driver, whose workers run the model."""
        return replace(self, task=self.task.with_values({"run.gpu": False}))

    def map_on_workers(
        self, workers: int, start: Callable[[Predictor], Callable[[Any], Any]], items: Sequence[Any]
    ) -> Iterator[Any]:
        """Each worker calls `start` once, for the function to map. Results come in any order."""
        from raytrain_jobs.runtime.ray_map import map_on_cluster

        job, tensors = self.task.job.with_values({"run.workers": min(workers, len(items))}), self.weights.tensors
        values = job.model_dump()

        def on_worker(use_gpu: bool) -> Callable[[Any], Any]:
            return start(build_predictor(build_task(values).with_values({"run.gpu": use_gpu}), tensors))

        return map_on_cluster(job, on_worker, items)


def require_count(workers: int) -> None:
    if workers < 0:
        raise InputError(f"--workers is {workers}; give 0 or more.")


def open_model(
    location: str | os.PathLike[str],
    which: str,
    overrides: Sequence[str],
    refuse_code: bool,
    more_keys: tuple[str, ...] = (),
    factories: tuple[str, ...] = (),
) -> StoredModel:
    """From a run folder, a search's folder or a weights file.

    `more_keys` may be overridden beside those for inference. `factories` are called beside the model's.
    """
    if which not in ("best", "last"):
        raise InputError(f"weights is {which!r}, but must be best or last.")
    run = RunFolder.at(location)
    with reading(run.location):
        if not run.exists(""):
            raise InputError(f"{run.location} is not a folder; give a run folder, such as runs/NAME.")
        if run.is_file(""):
            weights, latest = parse_weights(run.read(""), str(run.location)), {}
        else:
            run = best_run(run)
            log.info("Run folder: %s", run.location)
            weights, latest = read_weights(run, which), flatten(stored_values(run))
    # The data and the code may have moved since these weights were written. How the run was placed does not carry over.
    stored: dict[str, Any] = weights.job | {"run": {}, "tune": {}}
    for key in ("data.root", "run.code"):
        set_value(stored, key, latest.get(key) or flatten(weights.job).get(key, []))
    # But a task's samples may not bear more loader processes than it has trained with, and the storage has its scans.
    trained = latest or flatten(weights.job)
    set_value(stored, "run.loader_processes", trained.get("run.loader_processes", "auto"))
    if trained.get("data.stream") and trained.get("run.storage"):
        set_value(stored, "run.storage", trained["run.storage"])
    if not weights.is_intact:
        log.warning("The weights in %s have been edited or damaged since the run wrote them.", run.location)
    values = read_job(stored, overrides)
    _name_code(run, values, factories, refuse_code)
    task = build_task(values)
    allowed = dict.fromkeys([*more_keys, *task.job.inference_keys, *_ALWAYS_ALLOWED])
    for key in flatten(read_job({}, overrides)):
        if not any(f"{key}.".startswith(f"{one}.") for one in allowed):
            raise InputError(f"{key} cannot be changed here; the keys that can are {', '.join(allowed)}.")
    return StoredModel(run, task, weights)


def _name_code(run: RunFolder, values: dict[str, Any], factories: tuple[str, ...], refuse: bool) -> None:
    """People trust a safetensors file to run no code. A task of the user's own may call any factory."""
    flat = flatten(values)
    keys = CODE_KEYS if "task" in references(values) else ("model.factory", *factories)
    if not (named := ", ".join(f"{key} {flat[key]!r}" for key in keys if flat.get(key))):
        return
    if refuse:
        fix = "If you trust that code, leave out --refuse-code (in Python, refuse_code)"
        raise InputError(f"{run.location} names Python code: {named}. Nothing was imported. {fix}.")
    folders = f", also looking in {flat['run.code']}" if flat.get("run.code") else ""
    log.warning("%s", printable(f"Importing the Python code that {run.location} names{folders}: {named}."))


@contextmanager
def inferring(task: TaskParts) -> Iterator[None]:
    device = local_device(task.job.run.gpu)
    with restored_generators(device), torch_threads(task.job.run.local_cpus), tf32(device, allowed=False):
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            raise explain_fault(error, task.job, is_training=False) from error


@dataclass(frozen=True)
class ExportResult:
    run: Path | str
    out: Path
    files: list[Path]


@command
def export(
    run: str | os.PathLike[str],
    *overrides: str,
    format: str,
    out: str | os.PathLike[str],
    weights: str = "best",
    refuse_code: bool = False,
) -> ExportResult:
    """Writes a run's model in a form that other programs read.

    Args:
        run: A run folder, a search's folder or a weights file.
        overrides: `key=value` changes to how it is exported.
        format: onnx for segmentation and counting, or mesh or splats for rendering.
        out: A file such as .onnx, .ply, .glb or .splat, or a folder; a person gets a mesh of each frame there.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    with progress_console() as console, writing_into(out) as path:
        stored = open_model(run, weights, overrides, refuse_code, factories=("data.factory",) * (format == "mesh"))
        predictor = stored.predictor()
        if format not in predictor.export_formats:
            fix = f"use {' or '.join(predictor.export_formats)}" if predictor.export_formats else "it has no export"
            raise InputError(f"format is {format!r}, which a {predictor.job.task} run does not have; {fix}.")
        with inferring(stored.task), quietly():
            files = list(counted(predictor.export(format, path), "Exporting", console))
    return ExportResult(stored.run.location, path, files)


class LoadedModel:
    """Call it with an image, or for rendering with a camera."""

    def __init__(self, stored: StoredModel) -> None:
        self._predictor = stored.predictor()
        self._predictor.model.eval()  # weights that do not fit are refused now
        self._device = local_device(stored.task.job.run.gpu)
        self.job: dict[str, Any] = stored.task.job.model_dump()
        """The resolved job, with the class names under `data.classes`."""

    @torch.no_grad()
    def __call__(self, source: object) -> dict[str, Any]:
        """Takes a path, a URI, a Pillow image or a uint8 array [H, W, 3]; or an entry of a transforms file."""
        cpus = self._predictor.job.run.cpus
        with torch_threads(torch.get_num_threads() if cpus == "auto" else cpus), tf32(self._device, allowed=False):
            result = self._predictor.predict_one(source)
        return {name: value.cpu().numpy() if isinstance(value, Tensor) else value for name, value in result.items()}


@command
def load(run: str | os.PathLike[str], *overrides: str, weights: str = "best", refuse_code: bool = False) -> LoadedModel:
    """A predictor that needs neither Ray nor the training data.

    Args:
        run: A run folder, a search's folder or a weights file.
        overrides: `key=value` changes to how inference runs.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    return LoadedModel(open_model(run, weights, overrides, refuse_code))
