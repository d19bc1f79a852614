"""`train`, and the two commands that are made of it: `demo` and `drill`."""

import contextlib
import logging
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module, resources
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from raytrain_jobs.commands.guard import command
from raytrain_jobs.config.job import PLACEMENT_KEYS, Job, RunSection
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.console.progress import TrainingDisplay, log_file, progress_console, quietly
from raytrain_jobs.console.status_lines import RunStatusLines
from raytrain_jobs.console.text import printable
from raytrain_jobs.data.registry import check_format
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.run_setup import open_run, require_first_weights, resolve_job
from raytrain_jobs.engine.sampling import Plan, check_worker_count
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError, RunError, RunStopped, explained
from raytrain_jobs.events import Event, Saved
from raytrain_jobs.reports.page import write_report
from raytrain_jobs.run_files import LOG_FILE, REPORT_FILE
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.runtime.in_process import train_in_process
from raytrain_jobs.runtime.placement import place
from raytrain_jobs.storage.folder import RunFolder, cut_to_bytes, unique_stamp
from raytrain_jobs.storage.history import latest_previews
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.records import is_in_live_search, read_status, record_state
from raytrain_jobs.storage.stored import in_stored_reading, set_aside
from raytrain_jobs.storage.trackers.forwarding import forwarding, remote_trackers
from raytrain_jobs.storage.weights import checked_best, read_weights
from raytrain_jobs.tasks import TASK_NAMES, build_task

log = logging.getLogger(__name__)

_Show = Callable[[Event], None]
_DRILL_STEPS, _LEAST_DRILL_STEPS = 12, 8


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


@dataclass(frozen=True)
class DemoResult(TrainResult):
    job: Path
    headline: str
    """The name of the metric to look at."""
    baseline: float
    """That metric for a predictor that learns nothing."""


@command
def demo(task: str = "segmentation", *, out: str | os.PathLike[str] = "raytrain-demo") -> DemoResult:
    """Generates a small data set and a job file, and trains it on two Ray workers. Nothing is downloaded.

    Args:
        task: The task to show.
        out: The folder for the data, the job file and the run.
    """
    demos = [name for name in TASK_NAMES if (resources.files("raytrain_jobs.tasks") / name / "demo.py").is_file()]
    if task not in demos:
        raise InputError(f"task is {task!r}; use one of {', '.join(demos)}.")
    generator = import_module(f"raytrain_jobs.tasks.{task}.demo")
    folder = Path(out).expanduser().absolute()
    data, job_file = folder / f"{task}-data", folder / f"{task}.yaml"
    with explained(OSError, f"Cannot write into {folder}", "choose another --out"):
        if not data.exists():  # a second demo keeps what the user changed
            partial = folder / f".{task}-data.partial"
            generator.write_data(partial)
            partial.rename(data)
        if not job_file.exists():
            job = {"task": task, **generator.job(str(data))}
            job["run"] = {"workers": 2, "gpu": False, "storage": str(folder / "runs")}
            job_file.write_text(f"# raytrain-jobs train {shlex.quote(job_file.name)}\n{dump_yaml(job)}", "utf-8")
    result = train(job_file)
    headline = str(read_status(RunFolder.at(result.run)).headline)
    baseline = generator.baseline(data, result.metrics)
    return DemoResult(**vars(result), job=job_file, headline=headline, baseline=baseline)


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
