"""`train`: takes the run folder, and runs the loop in this process or on Ray."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from raytrain_jobs.commands.guard import command
from raytrain_jobs.config.job import PLACEMENT_KEYS, Job, RunSection
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.console.progress import TrainingDisplay, log_file, progress_console
from raytrain_jobs.console.status_lines import RunStatusLines
from raytrain_jobs.console.text import printable
from raytrain_jobs.data.registry import check_format
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.run_setup import open_run, require_first_weights, resolve_job
from raytrain_jobs.engine.sampling import check_worker_count
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.events import Event, Saved
from raytrain_jobs.reports.page import write_report
from raytrain_jobs.run_files import LOG_FILE, REPORT_FILE
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.runtime.in_process import train_in_process
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import latest_previews
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.records import is_in_live_search, read_status, record_state
from raytrain_jobs.storage.stored import in_stored_reading, set_aside
from raytrain_jobs.storage.trackers.forwarding import forwarding, remote_trackers
from raytrain_jobs.storage.weights import checked_best
from raytrain_jobs.tasks import build_task

log = logging.getLogger(__name__)

_Show = Callable[[Event], None]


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
        task = build_task(values := read_job(job, overrides))
        check_settings(task.job)
        remote_trackers(task.job)
        if not fresh:
            task = continued(task, values, lambda: RunFolder.at(task.job.run.storage).child(task.job.name))[0]
        _warn_of_unused_placement(task.job.run)
        return train_task(resolve_job(task), console, fresh, take_over)


def continued(
    task: TaskParts, values: dict[str, Any], folder: Callable[[], RunFolder]
) -> tuple[TaskParts, dict[str, Any]]:
    """The task and its job's values, reading the data as the run or search in that folder has."""
    try:
        kept = in_stored_reading(values, folder())
    except OSError:  # taking the folder's lock says what is wrong
        kept = values
    return task if kept is values else build_task(kept), kept


def _warn_of_unused_placement(settings: RunSection) -> None:
    """Not a refusal, so that a cluster's job file can be tried on a laptop."""
    given = [f"run.{key}" for key in PLACEMENT_KEYS if getattr(settings, key) != getattr(RunSection(), key)]
    if given and settings.workers == 0:
        log.warning("With run.workers=0 the run is in this process, without %s.", " and ".join(given))


def check_settings(job: Job) -> None:
    """What can be checked without the data, beyond the schema."""
    check_format(job.task, job.data)
    least, most = job.run.worker_range
    for workers in range(most, least - 1, -1):
        check_worker_count(job, workers)


def train_task(
    task: TaskParts, console: Console, fresh: bool = False, take_over: bool = False, callbacks: Sequence[Callback] = ()
) -> TrainResult:
    """For a resolved job. Each worker gets the `callbacks`."""
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    with locked(run, take_over) as taken_over:
        if is_in_live_search(run):
            raise InputError(f"{run.location} is a trial of a search that is running; wait for it, or stop it.")
        log.info("Run folder: %s", run.location)
        with RunStatusLines(console.file, run) as lines:
            return train_locked(task, run, console, taken_over, fresh, callbacks, lines.show)


def train_locked(
    task: TaskParts,
    run: RunFolder,
    console: Console,
    taken_over: threading.Event,
    fresh: bool = False,
    callbacks: Sequence[Callback] = (),
    watch: _Show | None = None,
    stop: threading.Event | None = None,
) -> TrainResult:
    """Setting `stop` does what Ctrl-C does."""
    run = run.with_retries(seconds(task.job.run.timeout))
    try:
        if not run.is_file("") and run.is_search:
            raise InputError(f"{run.location} is a search; train its best.yaml, or choose another name.")
        if (run.is_file("") or run.list()) and not run.is_run:
            raise InputError(f"{run.location} exists and is not a run folder; choose another name or run.storage.")
        if fresh:
            require_first_weights(task.job)
            set_aside(run, task.job)
        opened = open_run(task, run)
        with forwarding(task.job, run) as send_through, TrainingDisplay(console) as display:

            def show(event: Event) -> None:
                if taken_over.is_set():
                    raise RunError("Another driver has taken this run over.")
                display.show(event)
                if isinstance(event, Saved):
                    send_through(event.final_step)
                if watch:
                    watch(event)

            if opened:
                _run(opened, run, show, taken_over, callbacks, stop or threading.Event())
            else:
                log.info("This run has already finished.")
        checked_best(run, log.warning)
        write_report(run)
        return _result(task, run)
    except OSError as error:
        raise explain_fault(error, task.job) from error


def _run(
    task: TaskParts,
    run: RunFolder,
    show: _Show,
    taken_over: threading.Event,
    hooks: Sequence[Callback],
    stop: threading.Event,
) -> None:
    job = task.job
    try:
        with log_file(run, capture_output=job.run.workers != 0):
            if job.run.workers == 0:
                train_in_process(task, run, show, hooks, stop)
            else:
                from raytrain_jobs.runtime.ray_driver import train_on_ray  # in-process runs need no Ray

                train_on_ray(job, build_task, run, show, hooks, stop)
    except (InputError, RunError) as error:
        if not taken_over.is_set():
            with contextlib.suppress(OSError):  # the disk may be what failed
                record_state(run.with_retries(0), "failed", printable(str(error)))
                write_report(run.with_retries(0))
            if isinstance(error, RunError):
                error.add_note(f"Details are in {run.child(LOG_FILE).location}.")
        raise
    except KeyboardInterrupt:
        pass
    if read_status(run).state != "finished":
        record_state(run, "stopped")
        raise RunStopped("Stopped. The same command continues the run from its newest checkpoint.")


def _result(task: TaskParts, run: RunFolder) -> TrainResult:
    status = read_status(run)
    if status.stopped_by:
        log.info("The callback %s has stopped it.", status.stopped_by)
    elif status.stopped_early:
        patience, name = task.job.train.early_stopping, task.training.headline.name
        log.info("It stopped early, after %s validations without a better %s.", patience, name)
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
