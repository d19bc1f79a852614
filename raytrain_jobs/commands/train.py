import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.console.messages import log_file, progress_console
from raytrain_jobs.console.progress import TrainingDisplay
from raytrain_jobs.engine.opening import open_run, resolve_job
from raytrain_jobs.engine.plan import check_worker_count
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.runs.folder import RunFolder
from raytrain_jobs.runs.history import latest_previews
from raytrain_jobs.runs.lock import locked
from raytrain_jobs.runs.recipe import set_aside
from raytrain_jobs.runs.status import STATUS_FILE, read_status, update_status
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.runtime.in_process import train_in_process
from raytrain_jobs.tasks import build_task, worker_loop

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    run: Path
    step: int
    metrics: dict[str, float]
    """Of the last validation."""
    best_step: int | None
    best_metrics: dict[str, float]
    previews: list[Path]
    """Pictures from the last validation."""


def train(job: JobSource, *overrides: str, fresh: bool = False) -> TrainResult:
    """Trains a job, or continues its run.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`.
        fresh: Set an existing run of this name aside, and start again.
    """
    with progress_console() as console:
        task = build_task(read_job(job, overrides))
        for workers in task.job.run.worker_range:
            check_worker_count(task.job, workers)
        resolve_job(task)
        folder = Path(task.job.run.storage, task.job.name)
        run = RunFolder(str(folder))
        with locked(folder):
            log.info("Run folder: %s", folder)
            if not fresh or not run.exists(STATUS_FILE):
                _refuse_foreign_folder(run)
            if fresh:
                set_aside(folder)
            try:
                if open_run(task, run):
                    _run(task, run, console)
                else:
                    log.info("This run has already finished.")
            except OSError as error:
                raise explain_fault(error, task.job) from error
            return _result(run)


def _refuse_foreign_folder(run: RunFolder) -> None:
    if Path(run.root).is_file() or (run.list() and not run.exists(STATUS_FILE)):
        raise InputError(f"{run.root} exists and is not a run folder; choose another name or run.storage.")


def _run(task: Task, run: RunFolder, console: Console) -> None:
    job, log_path = task.job, Path(run.path("logs/train.log"))
    try:
        with log_file(log_path, capture_output=job.run.workers != 0), TrainingDisplay(console) as display:
            if job.run.workers == 0:
                train_in_process(task, run, display.show)
            else:
                from raytrain_jobs.runtime.ray_driver import train_on_ray  # in-process runs need no Ray

                train_on_ray(job, worker_loop(job.task), run, display.show)
    except (InputError, RunError) as error:
        with contextlib.suppress(OSError):  # the disk may be what failed
            update_status(run, state="failed", error=str(error))
        if isinstance(error, RunError):
            error.add_note(f"Details are in {log_path}.")
        raise
    except KeyboardInterrupt:
        pass
    status = read_status(run)
    if status.state != "finished":
        update_status(run, state="stopped")
        raise RunStopped("Stopped. The same command continues the run from its newest checkpoint.")
    if status.stopped_early:
        log.info("Stopped early: %s validations without a better %s.", job.train.early_stopping, task.headline.name)


def _result(run: RunFolder) -> TrainResult:
    status = read_status(run)
    return TrainResult(
        run=Path(run.root),
        step=status.step,
        metrics=status.last.metrics if status.last else {},
        best_step=status.best.step if status.best else None,
        best_metrics=status.best.metrics if status.best else {},
        previews=[Path(path) for path in latest_previews(run)],
    )
