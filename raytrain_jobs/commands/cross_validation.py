"""`cross_validate`: a run for each fold, and the mean and spread of their scores."""

import logging
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.training import train
from raytrain_jobs.config.image_job import ImageJob
from raytrain_jobs.config.loading import JobSource, dotted_keys, read_job
from raytrain_jobs.config.section import flatten
from raytrain_jobs.console.progress import progress_console
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks import build_task, find_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CrossValidationResult:
    headline: str
    """The name of the metric to look at."""
    mean: dict[str, float]
    std: dict[str, float]
    """The sample standard deviation over the folds."""
    folds: list[dict[str, Any]]
    """Each one's `fold`, `run`, `step` and `metrics`."""


@command
def cross_validate(
    job: JobSource, *overrides: str, fresh: bool = False, take_over: bool = False
) -> CrossValidationResult:
    """Trains a job on each of its `data.folds` folds in turn, or continues those runs.

    The scores are each run's last, since its best was picked on the fold that scores it.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`.
        fresh: Set existing runs of these names aside, and start again.
        take_over: On object storage, take the runs from a driver that is still alive.
    """
    values = read_job(job, overrides)
    if "data.fold" not in dotted_keys(find_task(values).job_type):
        raise InputError(f"task is {values['task']}, which has no data.fold; use train.")
    if (fold := flatten(values).get("data.fold")) is not None:
        raise InputError(f"data.fold is {fold}, but every fold is trained here; remove it, or use train.")
    first, folds = build_task(read_job(values, ["data.fold=0"])), list[dict[str, Any]]()
    count = cast(ImageJob, first.job).data.folds
    for fold in range(count):
        with progress_console():
            log.info("Fold %d, of 0 to %d.", fold, count - 1)
        own = (f"data.fold={fold}", f"name={first.job.name}-fold-{fold}")
        result = train(values, *own, fresh=fresh, take_over=take_over)
        folds.append({"fold": fold, "run": result.run, "step": result.step, "metrics": result.metrics})
    rows = [fold["metrics"] for fold in folds]
    scores = {name: [row[name] for row in rows] for name in rows[0] if all(name in row for row in rows)}
    mean = {name: float(np.mean(of)) for name, of in scores.items()}
    std = {name: float(np.std(of, ddof=1)) for name, of in scores.items()}
    return CrossValidationResult(first.training.headline.name, mean, std, folds)
