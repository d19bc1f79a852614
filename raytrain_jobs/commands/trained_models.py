"""`eval`, `predict`, `export` and `load`, and the loading of a model that they share."""

import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from rich.console import Console
from torch import Tensor

from raytrain_jobs.commands.guard import command, reading, writing_into
from raytrain_jobs.config.job import PLACEMENT_KEYS
from raytrain_jobs.config.loading import read_job, set_value
from raytrain_jobs.config.own_code import CODE_KEYS, references
from raytrain_jobs.config.section import flatten
from raytrain_jobs.console.progress import counted, progress_console, quietly
from raytrain_jobs.console.text import printable
from raytrain_jobs.data.paths import data_path
from raytrain_jobs.engine.evaluation import Evaluator, load_groups, scoring_groups
from raytrain_jobs.engine.kernels import tf32
from raytrain_jobs.engine.own_metrics import own_metrics
from raytrain_jobs.engine.sampling import restored_generators
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import local_device, torch_threads
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import Predicted
from raytrain_jobs.inference.predictor import Entry, ImagePredictor, Predictor, PredictRequest
from raytrain_jobs.run_files import EVAL
from raytrain_jobs.runtime.faults import explain_fault, is_lost_machine, own_frame
from raytrain_jobs.storage.folder import RunFolder, csv_bytes, unique_stamp
from raytrain_jobs.storage.history import write_picture
from raytrain_jobs.storage.records import best_run
from raytrain_jobs.storage.stored import stored_values
from raytrain_jobs.storage.weights import Weights, parse_weights, read_weights
from raytrain_jobs.tasks import build_predictor, build_task

log = logging.getLogger(__name__)

_ALWAYS_ALLOWED = ("run.gpu", "run.cpus", "run.code")
_EVAL_KEYS = (
    "data.root",
    "data.format",
    "data.images",
    "data.masks",
    "data.labels",
    "data.also_read",
    "data.match_radius",
    "run.loader_processes",
)
_WORKER_KEYS = tuple(f"run.{key}" for key in ("address", "queue_timeout", *PLACEMENT_KEYS))
_USES = {"probabilities": "segmentation runs", "workers": "folders of images", "points": "counting runs"}
_USES |= dict.fromkeys(("orbit", "fly_through", "seconds", "width"), "rendering runs")


@dataclass(frozen=True)
class StoredModel:
    run: RunFolder
    """The run folder, or the one weights file."""
    task: TaskParts
    weights: Weights

    def predictor(self) -> Predictor:
        return build_predictor(self.task, self.weights.tensors)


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
    # But a task's samples may not bear more loader processes than it has trained with.
    set_value(stored, "run.loader_processes", (latest or flatten(weights.job)).get("run.loader_processes", "auto"))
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
            raise explain_fault(error, task.job) from error


@dataclass(frozen=True)
class EvalResult:
    run: Path | str
    step: int
    split: str
    metrics: dict[str, float]
    samples: int
    """How many samples were scored."""
    table: list[dict[str, Any]]
    """The task's details, such as a row a class."""
    worst: list[dict[str, Any]]
    scores_file: Path | str
    """A CSV with a row a sample. The pictures lie beside it."""


@command
def eval(
    run: str | os.PathLike[str], *overrides: str, split: str = "val", weights: str = "best", refuse_code: bool = False
) -> EvalResult:
    """Scores a run's weights on a split of its data, and writes a score for each sample.

    Args:
        run: A run folder, or a search's for its best trial.
        overrides: `key=value` changes: where the data is, and how inference runs.
        split: train, val, test or all.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    if split not in ("train", "val", "test", "all"):
        raise InputError(f"split is {split!r}, but must be train, val, test or all.")
    with progress_console() as console:
        stored = open_model(run, weights, overrides, refuse_code, _EVAL_KEYS, ("data.factory", "loss.factory"))
        if stored.run.is_file(""):
            raise InputError(f"{stored.run.location} is a weights file; give its run folder, where the scores go.")
        try:
            with inferring(stored.task):
                return _score(stored, split, f"{EVAL}/{split}-{weights}", overrides, console)
        except OSError as error:
            if own_frame(error) or is_lost_machine(error):
                raise
            fix = "copy the run to where you can"
            raise InputError(f"Cannot write into {stored.run.location} ({error}); {fix}.") from error


def _score(stored: StoredModel, split: str, results: str, overrides: tuple[str, ...], console: Console) -> EvalResult:
    task, model = stored.task, stored.predictor().model
    samples = task.data.scoring_samples(split)
    if changes := sorted(override for override in overrides if not override.startswith("run.")):
        results += f"-{zlib.crc32(repr(changes).encode()):08x}"  # other data must not replace the run's own scores
    staging = f"{EVAL}/.{unique_stamp()}"

    device, count = local_device(task.job.run.gpu), len(samples.names)
    pictured = range(count if task.training.pictures_every_scored_sample else 0)
    groups = load_groups(task, samples, scoring_groups(task, count, device), device, task.job.run.local_cpus)
    own = own_metrics(task, device)
    evaluator = Evaluator(keeps_metric_inputs=bool(own))
    with closing(groups):
        for index in counted(range(count), "Scoring", console):
            if index not in evaluator.scores:
                evaluator.feed(task, model, next(groups), pictured)
                if own:
                    own.update(evaluator.take_metric_inputs(), samples.names)
            if index in evaluator.pictures:
                write_picture(stored.run, staging, samples.names[index], evaluator.pictures.pop(index))
    for index, picture in evaluator.worst.items():
        if picture is not None:
            write_picture(stored.run, staging, samples.names[index], picture)
    rows = [{"sample": name, **evaluator.scores[index]} for index, name in enumerate(samples.names)]
    stored.run.write(f"{staging}/scores.csv", csv_bytes(rows))
    stored.run.delete(results)
    stored.run.move(staging, results)
    summary = evaluator.summarise(task, own)
    if summary.warning:
        log.warning("%s", summary.warning)
    return EvalResult(
        run=stored.run.location,
        step=stored.weights.scores.step,
        split=split,
        metrics=summary.metrics,
        samples=len(rows),
        table=summary.table,
        worst=[rows[index] for index in evaluator.worst],
        scores_file=stored.run.child(f"{results}/scores.csv").location,
    )


@dataclass(frozen=True)
class PredictResult:
    run: Path | str
    out: Path
    files: list[Path]
    """The predictions, without their overlays."""
    unreadable: list[str] = field(default_factory=list)
    """The inputs that were left out."""


@command
def predict(
    run: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *overrides: str,
    out: str | os.PathLike[str],
    orbit: bool = False,
    fly_through: bool = False,
    seconds: float | None = None,
    width: int | None = None,
    probabilities: bool = False,
    points: bool = False,
    workers: int = 0,
    weights: str = "best",
    refuse_code: bool = False,
) -> PredictResult:
    """Writes a run's predictions for new input.

    Args:
        run: A run folder, a search's folder or a weights file.
        source: An image or a folder of images, as a path or URI; for rendering, a JSON file of cameras.
        overrides: `key=value` changes to how inference runs.
        out: The folder to write into; for a video of a rendering run, an .mp4 file.
        orbit: For rendering, write a turntable animation.
        fly_through: For rendering, write a video along the training cameras.
        seconds: The length of that video, or of an orbit's.
        width: Of a video, in pixels; by default as it was trained, or as a camera path says.
        probabilities: For segmentation, also write each class's probabilities.
        points: For counting, also write where the objects are.
        workers: Spread the images over this many Ray workers; 0 predicts in this process.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    if source is None and not (orbit or fly_through):
        raise InputError("There is nothing to predict; give an input, or --orbit or --fly-through for a rendering run.")
    if workers < 0:
        raise InputError(f"--workers is {workers}; give 0 or more.")
    with progress_console() as console, writing_into(out) as folder:
        stored = open_model(run, weights, overrides, refuse_code, ("data.also_read", *_WORKER_KEYS * bool(workers)))
        job = stored.task.job
        here = replace(stored, task=stored.task.with_values({"run.gpu": False})) if workers else stored
        predictor = here.predictor()
        path = None if source is None else data_path(source, also_read=job.data.also_read)
        if path and not path.exists():
            raise InputError(f"{path} does not exist; check the path of the input.")
        more: dict[str, Any] = {"points": points, "fly_through": fly_through, "seconds": seconds, "width": width}
        for option, given in ({"probabilities": probabilities, "workers": workers, "orbit": orbit} | more).items():
            if given and option not in predictor.options:
                problem = f"--{option.replace('_', '-')} is for {_USES[option]}"
                raise InputError(f"{problem}, and this is a {job.task} run; leave it out.")
        location = str(source if "://" in str(source) else path)
        on_workers = partial(_on_workers, stored, workers, location, probabilities, points) if workers else None
        request = PredictRequest(
            path, folder, orbit, probabilities, on_workers, partial(counted, console=console), **more
        )
        with inferring(here.task), quietly():
            return PredictResult(stored.run.location, folder, *predictor.predict_files(request))


def _on_workers(
    stored: StoredModel, workers: int, location: str, probabilities: bool, points: bool, images: list[Entry]
) -> Iterable[Predicted]:
    from raytrain_jobs.runtime.ray_map import map_on_cluster

    job, tensors = stored.task.job.with_values({"run.workers": min(workers, len(images))}), stored.weights.tensors
    values = job.model_dump()

    def start(use_gpu: bool) -> Callable[[Entry], Predicted]:
        predictor = cast(ImagePredictor, build_predictor(build_task(values).with_values({"run.gpu": use_gpu}), tensors))
        return partial(predictor.predict_file, data_path(location), probabilities, points)

    return map_on_cluster(job, start, images)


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
