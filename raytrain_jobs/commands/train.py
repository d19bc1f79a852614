import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from raytrain_jobs.commands.guard import command
from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.console.messages import LOG_FILE, log_file, progress_console
from raytrain_jobs.console.progress import TrainingDisplay
from raytrain_jobs.console.tables import printable
from raytrain_jobs.engine.events import Event, Saved
from raytrain_jobs.engine.opening import open_run, require_first_weights, resolve_job
from raytrain_jobs.engine.plan import check_worker_count
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.reports.page import REPORT_FILE, write_report
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.runtime.in_process import train_in_process
from raytrain_jobs.storage.best import checked_best
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import latest_previews
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.recipe import set_aside
from raytrain_jobs.storage.search import SEARCH_FILE, is_in_live_search
from raytrain_jobs.storage.status import STATUS_FILE, read_status, update_status
from raytrain_jobs.storage.trackers.forwarding import forwarding, remote_trackers
from raytrain_jobs.tasks import build_task, worker_loop

log = logging.getLogger(__name__)

_Loop = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class TrainResult:
    run: Path | str
    """A path, or for object storage a URI."""
    step: int
    skipped_steps: int
    metrics: dict[str, float]
    """Of the last validation."""
    best_step: int | None
    best_metrics: dict[str, float]
    previews: list[Path | str]
    """Pictures from the last validation."""
    report: Path | str


@command
def train(job: JobSource, *overrides: str, fresh: bool = False, take_over: bool = False) -> TrainResult:
    """Trains a job, or continues its run.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`.
        fresh: Set an existing run of this name aside, and start again.
        take_over: On object storage, take the run from a driver that is still alive.
    """
    with progress_console() as console:
        task = build_task(read_job(job, overrides))
        check_placement(task.job)
        remote_trackers(task.job)
        resolve_job(task)
        return train_task(task, console, fresh, take_over)


def check_placement(job: Job) -> None:
    least, most = job.run.worker_range
    for workers in range(most, least - 1, -1):
        check_worker_count(job, workers)


def train_task(
    task: Task, console: Console, fresh: bool = False, take_over: bool = False, loop: _Loop | None = None
) -> TrainResult:
    """For a resolved job. `loop` replaces the task's own on Ray workers."""
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    with locked(run, take_over) as taken_over:
        if is_in_live_search(run):
            raise InputError(f"{run.location} is a trial of a search that is running; wait for it, or stop it.")
        log.info("Run folder: %s", run.location)
        return train_locked(task, run, console, taken_over, fresh, loop)


def train_locked(
    task: Task,
    run: RunFolder,
    console: Console,
    taken_over: threading.Event,
    fresh: bool = False,
    loop: _Loop | None = None,
    watch: Callable[[Event], None] | None = None,
) -> TrainResult:
    run = run.patient(seconds(task.job.run.timeout))
    try:
        if not run.is_file("") and run.is_file(SEARCH_FILE):
            raise InputError(f"{run.location} is a search; train its best.yaml, or choose another name.")
        if (run.is_file("") or run.list()) and not run.exists(STATUS_FILE):
            raise InputError(f"{run.location} exists and is not a run folder; choose another name or run.storage.")
        if fresh:
            require_first_weights(task.job)
            set_aside(run, task.job)
        is_due = open_run(task, run)
        with forwarding(task.job, run) as send_through, TrainingDisplay(console) as display:

            def show(event: Event) -> None:
                if taken_over.is_set():
                    raise RunError("Another driver has taken this run over.")
                display.show(event)
                if isinstance(event, Saved):
                    send_through(event.final_step)
                if watch:
                    watch(event)

            if is_due:
                _run(task, run, show, taken_over, loop)
            else:
                log.info("This run has already finished.")
        checked_best(run, log.warning)
        write_report(run)
        return _result(task, run)
    except OSError as error:
        raise explain_fault(error, task.job) from error


def _run(
    task: Task, run: RunFolder, show: Callable[[Event], None], taken_over: threading.Event, loop: _Loop | None
) -> None:
    job = task.job
    try:
        with log_file(run, capture_output=job.run.workers != 0):
            if job.run.workers == 0:
                train_in_process(task, run, show)
            else:
                from raytrain_jobs.runtime.ray_driver import train_on_ray  # in-process runs need no Ray

                train_on_ray(job, loop or worker_loop(job.task), run, show)
    except (InputError, RunError) as error:
        if not taken_over.is_set():
            with contextlib.suppress(OSError):  # the disk may be what failed
                update_status(run.patient(0), state="failed", error=printable(str(error)))
                write_report(run.patient(0))
            if isinstance(error, RunError):
                error.add_note(f"Details are in {run.child(LOG_FILE).location}.")
        raise
    except KeyboardInterrupt:
        pass
    if read_status(run).state != "finished":
        update_status(run, state="stopped")
        raise RunStopped("Stopped. The same command continues the run from its newest checkpoint.")


def _result(task: Task, run: RunFolder) -> TrainResult:
    status = read_status(run)
    if status.stopped_early:
        log.info(
            "It stopped early, after %s validations without a better %s.",
            task.job.train.early_stopping,
            task.headline.name,
        )
    return TrainResult(
        run=run.location,
        step=status.step,
        skipped_steps=status.skipped_steps,
        metrics=status.last.metrics if status.last else {},
        best_step=status.best.step if status.best else None,
        best_metrics=status.best.metrics if status.best else {},
        previews=[run.child(name).location for name in latest_previews(run)],
        report=run.child(REPORT_FILE).location,
    )
