import logging
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.trained import Trained, inferring, read_trained
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.console.progress import counted
from raytrain_jobs.engine.evaluation import Evaluator
from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.faults import is_lost_machine, own_frame
from raytrain_jobs.storage.folder import unique_stamp
from raytrain_jobs.storage.history import write_picture
from raytrain_jobs.storage.tables import csv_bytes

log = logging.getLogger(__name__)

_DATA_KEYS = ("data.root", "data.format", "data.labels", "data.also_read")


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
        trained = read_trained(run, weights, overrides, refuse_code, _DATA_KEYS, ("data.factory", "loss.factory"))
        if trained.run.is_file(""):
            raise InputError(f"{trained.run.location} is a weights file; give its run folder, where the scores go.")
        try:
            with inferring(trained.task):
                return _score(trained, split, f"eval/{split}-{weights}", overrides, console)
        except OSError as error:
            if own_frame(error) or is_lost_machine(error):
                raise
            raise InputError(
                f"Cannot write into {trained.run.location} ({error}); copy the run to where you can."
            ) from error


def _score(trained: Trained, split: str, results: str, overrides: tuple[str, ...], console: Console) -> EvalResult:
    task, model, evaluator = trained.task, trained.model(), Evaluator()
    samples = task.scoring_samples(split)
    if changes := sorted(override for override in overrides if not override.startswith("run.")):
        results += f"-{zlib.crc32(repr(changes).encode()):08x}"  # other data must not replace the run's own scores
    staging = f"eval/.{unique_stamp()}"

    for index in counted(range(len(samples.names)), "Scoring", console):
        evaluator.feed(task, model, samples, index, with_picture=task.pictures_every_scored_sample)
        if index in evaluator.pictures:
            write_picture(trained.run, staging, samples.names[index], evaluator.pictures.pop(index))
    for index, picture in evaluator.worst.items():
        if picture is not None:
            write_picture(trained.run, staging, samples.names[index], picture)
    rows = [{"sample": name, **evaluator.scores[index]} for index, name in enumerate(samples.names)]
    trained.run.write(f"{staging}/scores.csv", csv_bytes(rows))
    trained.run.delete(results)
    trained.run.move(staging, results)
    summary = evaluator.summarise(task)
    if summary.warning:
        log.warning("%s", summary.warning)
    return EvalResult(
        run=trained.run.location,
        step=trained.weights.scores.step,
        split=split,
        metrics=summary.metrics,
        samples=len(rows),
        table=summary.table,
        worst=[rows[index] for index in evaluator.worst],
        scores_file=trained.run.child(f"{results}/scores.csv").location,
    )
