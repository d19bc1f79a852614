import logging
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_jobs.commands.trained import trained_model, writing_into
from raytrain_jobs.config.loading import require_data_folder
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.console.progress import counted
from raytrain_jobs.engine.evaluation import Evaluator
from raytrain_jobs.errors import InputError
from raytrain_jobs.runs.folder import unique_stamp
from raytrain_jobs.runs.history import write_picture
from raytrain_jobs.runs.tables import csv_bytes

log = logging.getLogger(__name__)

_WORST_SHOWN = 5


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


def eval(run: str | os.PathLike[str], *overrides: str, split: str = "val", weights: str = "best") -> EvalResult:
    """Scores a run's weights on a split of its data, and writes a score for each sample.

    Args:
        run: The run folder.
        overrides: `key=value` changes: where the data is, and how inference runs.
        split: train, val, test or all.
        weights: best or last.
    """
    if split not in ("train", "val", "test", "all"):
        raise InputError(f"split is {split!r}, but must be train, val, test or all.")
    with (
        progress_console() as console,
        trained_model(run, weights, overrides, ("data.root", "data.format")) as trained,
        writing_into(trained.run.path("eval")),
    ):
        task, evaluator, results = trained.task, Evaluator(), f"eval/{split}-{weights}"
        require_data_folder(task.job)
        samples = task.scoring_samples(split)
        if changes := sorted(override for override in overrides if not override.startswith("run.")):
            results += f"-{zlib.crc32(repr(changes).encode()):08x}"  # other data must not replace the run's own scores
        staging = f"eval/.{unique_stamp()}"

        def score(into: Evaluator, index: int, with_picture: bool) -> None:
            into.feed(task, trained.model, samples, index, with_picture)
            if with_picture:
                write_picture(trained.run, staging, samples.names[index], into.pictures.pop(index))

        for index in counted(range(len(samples.names)), "Scoring", console):
            score(evaluator, index, task.pictures_every_scored_sample)
        worst = evaluator.worst_first(task)[:_WORST_SHOWN]
        for index in () if task.pictures_every_scored_sample else worst:
            score(Evaluator(), index, with_picture=True)
        rows = [{"sample": name, **evaluator.scores[index]} for index, name in enumerate(samples.names)]
        trained.run.write(f"{staging}/scores.csv", csv_bytes(rows))
        trained.run.delete(results)
        trained.run.move(staging, results)
        summary = evaluator.summarise(task)
        if summary.warning:
            log.warning("%s", summary.warning)
    return EvalResult(
        run=trained.run.location,
        step=trained.step,
        split=split,
        metrics=summary.metrics,
        samples=len(rows),
        table=summary.table,
        worst=[rows[index] for index in worst],
        scores_file=trained.run.child(f"{results}/scores.csv").location,
    )
