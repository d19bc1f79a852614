"""`drill`: shows on the user's own job that failures change no weight."""

import contextlib
import logging
import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.training import train_task
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.console.progress import progress_console, quietly
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.engine.sampling import Plan, check_worker_count
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.runtime.placement import place
from raytrain_jobs.storage.folder import RunFolder, cut_to_bytes, unique_stamp
from raytrain_jobs.storage.weights import read_weights
from raytrain_jobs.tasks import build_task

log = logging.getLogger(__name__)

_DRILL_STEPS, _LEAST_DRILL_STEPS = 12, 8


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


@dataclass(frozen=True)
class _Kills(Callback):
    """The last worker kills itself once after each of these steps, and notes the times in the run folder."""

    run: RunFolder
    steps: tuple[int, ...]

    def before_step(self, step: int, worker: Worker) -> None:
        if worker.rank == worker.world_size - 1:
            if self.run.exists(f"drill/killed-{self.steps[0]}"):
                self._note_once("drill/recovered")
            if step in self.steps and self._note_once(f"drill/killed-{step}"):
                os.kill(os.getpid(), signal.SIGKILL)

    def _note_once(self, name: str) -> bool:
        if is_new := not self.run.exists(name):
            self.run.write_json(name, time.time())
        return is_new


@command
def drill(job: JobSource, *overrides: str) -> DrillResult:
    """Kills and resizes a short exact run of a job, and compares it with an unbroken one.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`. `train.steps` lengthens the drill.
    """
    from raytrain_jobs.runtime.ray_cluster import ray_for

    with progress_console() as console, contextlib.ExitStack() as stack:
        task = build_task(read_job(job, [f"train.steps={_DRILL_STEPS}", *overrides, "train.exact=true"]))
        task = resolve_job(task)
        steps, name = Plan.of(task).total_steps, f"{cut_to_bytes(task.job.name, 150)}-drill-{unique_stamp()}"
        if steps < _LEAST_DRILL_STEPS:
            raise InputError(f"train.steps is {steps}; a drill needs at least {_LEAST_DRILL_STEPS}.")
        workers = max(task.job.run.worker_range[0], min(2, task.job.micro_batches))
        check_worker_count(task.job, workers)
        stack.enter_context(quietly())
        cluster = stack.enter_context(ray_for(task.job.with_values({"run.workers": workers}).run))
        own = place(task.job.with_values({"run.workers": task.job.run.workers or 1}), cluster)
        room = (replace(own, cpus=1) if task.job.run.cpus == "auto" else own).largest_group(cluster.live)
        workers = max(own.least, min(2, task.job.micro_batches, room))
        every = steps // 4
        kills = (every + 1, 2 * every + 1)  # each a step after a checkpoint, so that work is repeated
        unbroken, disturbed = (RunFolder.at(task.job.run.storage).child(name + end) for end in ("-a", "-b"))

        def variant(run: RunFolder, count: int) -> TaskParts:
            learning = {"name": run.split()[1], "train.early_stopping": None, "train.validate_every": steps}
            running = {"run.workers": count, "run.checkpoint_every": every, "run.retries": 1, "run.trackers": []}
            on_cpus = {} if own.use_gpu else {"run.gpu": False, "run.gpu_share": 1.0}
            return build_task(task.job.with_values(learning | running | on_cpus).model_dump())

        log.info("1/3: an unbroken run.")
        train_task(variant(unbroken, workers), console)
        log.info("2/3: the same, with a worker killed after steps %d and %d. Ray restarts it once.", *kills)
        try:
            train_task(variant(disturbed, workers), console, callbacks=[_Kills(disturbed, kills)])
        except RunError:
            if not disturbed.exists(f"drill/killed-{kills[1]}"):
                raise
        log.info("3/3: continuing it with run.workers=%d.", workers - 1)
        train_task(variant(disturbed, workers - 1), console)

    expected, found = (read_weights(run, "last").tensors for run in (unbroken, disturbed))
    differing = sorted(name for name, tensor in expected.items() if not torch.equal(tensor, found[name]))
    seconds = disturbed.read_json("drill/recovered") - disturbed.read_json(f"drill/killed-{kills[0]}")
    for run in () if differing else (unbroken, disturbed):
        run.delete("")
    kept = [unbroken.location, disturbed.location] if differing else []
    return DrillResult(not differing, differing, steps, [workers, workers - 1], round(seconds, 1), kept)
