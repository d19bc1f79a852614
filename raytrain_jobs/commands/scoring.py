"""`eval`."""

import logging
import os
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from rich.console import Console

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.trained_models import WORKER_KEYS, StoredModel, inferring, open_model, require_count
from raytrain_jobs.console.progress import counted, progress_console, quietly
from raytrain_jobs.engine.evaluation import Evaluator, load_groups, scoring_groups
from raytrain_jobs.engine.own_metrics import own_metrics
from raytrain_jobs.engine.task import Samples
from raytrain_jobs.engine.worker import local_device
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.predictor import Predictor
from raytrain_jobs.run_files import EVAL
from raytrain_jobs.runtime.faults import is_lost_machine, own_frame
from raytrain_jobs.storage.folder import csv_bytes, unique_stamp
from raytrain_jobs.storage.history import write_picture

log = logging.getLogger(__name__)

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
_MOST_SAMPLES_A_CALL = 16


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
    run: str | os.PathLike[str],
    *overrides: str,
    split: str = "val",
    workers: int = 0,
    weights: str = "best",
    refuse_code: bool = False,
) -> EvalResult:
    """Scores a run's weights on a split of its data, and writes a score for each sample.

    Args:
        run: A run folder, or a search's for its best trial.
        overrides: `key=value` changes: where the data is, and how inference runs.
        split: train, val, test or all.
        workers: Spread the samples over this many Ray workers; 0 scores in this process.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    if split not in ("train", "val", "test", "all"):
        raise InputError(f"split is {split!r}, but must be train, val, test or all.")
    require_count(workers)
    with progress_console() as console:
        stored = open_model(
            run,
            weights,
            overrides,
            refuse_code,
            _EVAL_KEYS + WORKER_KEYS * bool(workers),
            ("data.factory", "loss.factory"),
        )
        if stored.run.is_file(""):
            raise InputError(f"{stored.run.location} is a weights file; give its run folder, where the scores go.")
        try:
            with inferring((stored.without_gpu() if workers else stored).task):
                return _score(stored, split, f"{EVAL}/{split}-{weights}", overrides, workers, console)
        except OSError as error:
            if own_frame(error) or is_lost_machine(error):
                raise
            fix = "copy the run to where you can"
            raise InputError(f"Cannot write into {stored.run.location} ({error}); {fix}.") from error


def _score(
    stored: StoredModel, split: str, results: str, overrides: tuple[str, ...], workers: int, console: Console
) -> EvalResult:
    task, predictor = stored.task, (stored.without_gpu() if workers else stored).predictor()
    samples = task.data.scoring_samples(split)
    if changes := sorted(override for override in overrides if not override.startswith("run.")):
        results += f"-{zlib.crc32(repr(changes).encode()):08x}"  # other data must not replace the run's own scores
    staging = f"{EVAL}/.{unique_stamp()}"

    own = own_metrics(task, local_device(predictor.job.run.gpu))
    evaluator = Evaluator()
    parts = _on_workers(stored, split, len(samples.names), workers) if workers else _here(predictor, samples)
    with closing(parts):
        for index in counted(range(len(samples.names)), "Scoring", console):
            if index not in evaluator.scores:
                evaluator.add(task, next(parts))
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


class _Scorer:
    """Scores groups of samples, each into an `Evaluator` of its own, so that they add up alike from anywhere."""

    def __init__(self, predictor: Predictor, samples: Samples) -> None:
        self._task, self._model, self._samples = predictor.task, predictor.model, samples
        self.device = local_device(predictor.job.run.gpu)
        self._has_own_metrics = bool(own_metrics(self._task, self.device))
        self._worst: dict[int, dict[str, float]] = {}

    def score(self, groups: Sequence[range], cpus: int) -> Generator[Evaluator]:
        task = self._task
        pictured = range(len(self._samples.names) if task.training.pictures_every_scored_sample else 0)
        with closing(load_groups(task, self._samples, groups, self.device, cpus)) as loaded:
            for group in loaded:
                # It knows the worst so far, so that it draws only a sample that is worse.
                part = Evaluator(self._has_own_metrics, scores=dict(self._worst), worst=dict.fromkeys(self._worst))
                part.feed(task, self._model, group, pictured)
                earlier, self._worst = self._worst, {index: part.scores[index] for index in part.worst}
                for index in earlier:
                    del part.scores[index]
                    part.worst.pop(index, None)
                yield part


def _here(predictor: Predictor, samples: Samples) -> Generator[Evaluator]:
    scorer = _Scorer(predictor, samples)
    return scorer.score(scoring_groups(predictor.task, len(samples.names), scorer.device), predictor.job.run.local_cpus)


def _on_workers(stored: StoredModel, split: str, count: int, workers: int) -> Generator[Evaluator]:
    """In the samples' order, which the rounding of sums and some torchmetrics depend on."""

    def start(predictor: Predictor) -> Callable[[range], tuple[int, list[Evaluator]]]:
        samples = predictor.task.data.scoring_samples(split)
        if len(samples.names) != count:
            problem = (
                f"A worker finds {len(samples.names)} samples in {predictor.job.data.root}, and this machine {count}"
            )
            raise InputError(f"{problem}; put the data where all machines read the same, such as in a bucket.")
        scorer = _Scorer(predictor, samples)
        groups = scoring_groups(predictor.task, count, scorer.device)
        each = len(groups[0])
        return lambda some: (some.start, list(scorer.score(groups[some.start // each : -(-some.stop // each)], cpus=1)))

    together = len(scoring_groups(stored.task, count, torch.device("cuda"))[0])  # so that a call has whole groups
    size = together * max(1, min(_MOST_SAMPLES_A_CALL, count // (4 * workers)) // together)
    calls = [range(first, min(count, first + size)) for first in range(0, count, size)]
    arrived: dict[int, list[Evaluator]] = {}
    with quietly(), closing(cast(Generator[Any], stored.map_on_workers(workers, start, calls))) as results:
        for call in calls:
            while call.start not in arrived:
                arrived.update([next(results)])
            yield from arrived.pop(call.start)
