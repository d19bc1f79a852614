import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.train import train_task
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.console.messages import progress_console, quietly
from raytrain_jobs.engine.opening import resolve_job
from raytrain_jobs.engine.plan import Plan, check_worker_count
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.storage.folder import RunFolder, cut_to_bytes, unique_stamp
from raytrain_jobs.storage.weights import read_weights
from raytrain_jobs.tasks import build_task, task_type_of

log = logging.getLogger(__name__)

_STEPS = 12
_LEAST_STEPS = 8


@dataclass(frozen=True)
class DrillResult:
    identical: bool
    differing: list[str]
    """Names of the tensors that differ."""
    steps: int
    workers: list[int]
    """Before and after the change; 0 is in-process."""
    recovery_seconds: float
    """From the first kill to the start of the next step."""
    runs: list[Path | str]
    """The unbroken and the disturbed run folder. They are kept only if they differ."""


@command
def drill(job: JobSource, *overrides: str) -> DrillResult:
    """Kills and resizes a short exact run of a job, and compares it with an unbroken one.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`. `train.steps` lengthens the drill.
    """
    from raytrain_jobs.runtime.ray_driver import ray_for
    from raytrain_jobs.runtime.ray_sabotage import recovery_seconds, sabotaged_loop

    with progress_console() as console:
        task = build_task(read_job(job, [f"train.steps={_STEPS}", *overrides, "train.exact=true"]))
        resolve_job(task)
        steps, name = Plan.of(task).total_steps, f"{cut_to_bytes(task.job.name, 150)}-drill-{unique_stamp()}"
        if steps < _LEAST_STEPS:
            raise InputError(f"train.steps is {steps}; a drill needs at least {_LEAST_STEPS}.")
        workers = max(task.job.run.worker_range[0], min(2, task.job.micro_batches))
        check_worker_count(task.job, workers)
        every = steps // 4
        kills = (every + 1, 2 * every + 1)  # each a step after a checkpoint, so that work is repeated
        unbroken, disturbed = (RunFolder.at(task.job.run.storage).child(name + end) for end in ("-a", "-b"))

        def variant(run: RunFolder, count: int) -> Task:
            changed = task.job.model_copy(deep=True)
            changed.name, changed.train.early_stopping, changed.train.validate_every = run.split()[1], None, steps
            changed.run.workers, changed.run.checkpoint_every, changed.run.retries = count, every, 1
            changed.run.trackers = []
            return type(task)(changed)

        with quietly(), ray_for(variant(unbroken, workers).job):
            log.info("1/3: an unbroken run.")
            train_task(variant(unbroken, workers), console)
            log.info("2/3: the same, with a worker killed after steps %d and %d. Ray restarts it once.", *kills)
            try:
                train_task(
                    variant(disturbed, workers), console, loop=partial(sabotaged_loop, task_type_of, disturbed, kills)
                )
            except RunError:
                if not disturbed.exists(f"drill/killed-{kills[1]}"):
                    raise
            log.info("3/3: continuing it with run.workers=%d.", workers - 1)
            train_task(variant(disturbed, workers - 1), console)

    expected, found = (read_weights(run, "last").tensors for run in (unbroken, disturbed))
    differing = sorted(name for name, tensor in expected.items() if not torch.equal(tensor, found[name]))
    seconds = recovery_seconds(disturbed, kills[0])
    for run in () if differing else (unbroken, disturbed):
        run.delete("")
    kept = [unbroken.location, disturbed.location] if differing else []
    return DrillResult(not differing, differing, steps, [workers, workers - 1], round(seconds, 1), kept)
