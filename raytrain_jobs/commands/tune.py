"""`tune`, and what each of its trials runs."""

import json
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.training import check_settings, continued, train_locked
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.console.progress import SearchDisplay, log_file, progress_console
from raytrain_jobs.console.status_lines import SearchStatusLines
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.errors import InputError, QueueTimeout, RunError, RunStopped, TransientError
from raytrain_jobs.events import Event, Queued, Started, Validated
from raytrain_jobs.reports.page import write_search_report
from raytrain_jobs.run_files import BEST_JOB_FILE, SEARCH_FILE
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.records import Trial, read_status, trial_folder
from raytrain_jobs.storage.trackers.forwarding import remote_trackers
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tuning.space import Proposer, check_space
from raytrain_jobs.tuning.study import Study, new_search, search_folder, write_results

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    run: Path | str
    """The search's folder."""
    metric: str
    trials: list[dict[str, Any]]
    """`name`, `state`, `params`, `score`, `step`, `total_steps`, `error` and `run`, from the job as written on."""
    best: dict[str, Any]
    best_job: Path | str


@command
def tune(job: JobSource, *overrides: str, fresh: bool = False, take_over: bool = False) -> TuneResult:
    """Searches the space in a job's `tune` section, or continues its search.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`.
        fresh: Set an existing search of this name aside, and start again.
        take_over: On object storage, take the search from a driver that is still alive.
    """
    with progress_console() as console:
        values = read_job(job, overrides)
        task = build_task(values)
        check_search(task, values)
        remote_trackers(task.job)
        if not fresh:
            task, values = continued(task, values, lambda: search_folder(task.job))
        as_written, task = task.job, resolve_job(task)
        _warn_of_few_validations(task)
        try:
            folder = search_folder(as_written)
            with locked(folder, take_over) as taken_over:
                log.info("Search folder: %s", folder.location)
                folder = folder.with_retries(seconds(as_written.run.timeout))
                study = Study(values, as_written, task, folder, fresh, taken_over)
                _run_visibly(study, console)
        except OSError as error:
            raise explain_fault(error, as_written) from error
    return _result(study)


def check_search(task: TaskParts, values: dict[str, Any]) -> None:
    """All that needs no data."""
    check_settings(task.job)
    check_space(task.job, values)
    new_search(task)
    Proposer(task.job)


def _warn_of_few_validations(task: TaskParts) -> None:
    plan, config = Plan.of(task), task.job.tune
    if config.scheduler and plan.total_steps <= config.grace * (task.job.train.validate_every or plan.steps_per_epoch):
        log.warning("No trial can be stopped early, as none validates before its end; lower train.validate_every.")


def _run_visibly(study: Study, console: Console) -> None:
    lines = SearchStatusLines(console.file, study.folder, study.search, study.proposer.count)
    with log_file(study.folder, capture_output=True), SearchDisplay(console, study.search) as display, lines:

        def show(trial: Trial) -> None:
            display.show(trial)
            lines.show()

        def queued(event: Queued) -> None:
            log.warning("%s", event.text)
            lines.show(event)

        study.show, study.queued = show, queued
        _run(study)


def _run(study: Study) -> None:
    from raytrain_jobs.runtime.ray_tune import run_study

    search = study.search
    try:
        is_whole = not study.trials_left or study.is_out_of_time or run_study(study, run_trial)
        study.raise_fatal()
        search.state = "stopped" if not is_whole else "finished" if search.best else "failed"
    except KeyboardInterrupt:
        search.state = "stopped"
    finally:
        search.state = "failed" if search.state == "running" else search.state
        study.record()
    write_results(study)
    write_search_report(study.folder)
    if search.state == "stopped":
        raise RunStopped("Stopped. The same command continues the search.")
    if study.is_out_of_time:
        log.warning("tune.time_budget is used up. With a larger one, the same command continues the search.")
    if search.state == "failed":
        causes = Counter(trial.error for trial in search.trials if trial.error).most_common(3)
        listed = "".join(f"\n  {count} of {len(search.trials)}: {cause}" for cause, count in causes)
        too_short = "No trial reached a validation within tune.time_budget; raise it."
        raise RunError(f"Every trial failed:{listed}" if causes else too_short)


def _result(study: Study) -> TuneResult:
    search = study.search

    def described(trial: Trial) -> dict[str, Any]:
        state = "interrupted" if trial.state == "running" else trial.state
        run = trial_folder(study.folder, trial).location
        found = {"state": state, "score": search.score(trial), "step": trial.step, "run": run}
        return trial.model_dump(exclude={"curve", "is_retryable"}) | found

    trials = [described(trial) for trial in search.trials]
    best = next(row for row, trial in zip(trials, search.trials, strict=True) if trial is search.best)
    return TuneResult(study.folder.location, search.metric, trials, best, study.folder.child(BEST_JOB_FILE).location)


def run_trial(config: dict[str, Any], report: Callable[[dict[str, Any]], None], stop: threading.Event) -> None:
    """In the trial's own process: an ordinary run that tells Tune of each validation."""
    from raytrain_jobs.runtime.ray_cluster import require_usable_gpu  # checking a search needs no Ray
    from raytrain_jobs.runtime.ray_metrics import RunMetrics
    from raytrain_jobs.runtime.ray_probe import problem_here

    task, metric = build_task(json.loads(config["job"])), config["metric"]
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    curve: dict[int, float] = {}
    told_at = time.monotonic()
    gauges = RunMetrics(run.title) if task.job.run.workers == 0 else None  # a TorchTrainer's driver has its own
    news: dict[str, Any] = {"state": "running", "total_steps": 0, "is_last": False, "has_machines": False}

    def recall(through: int) -> None:
        curve.clear()
        rows = (row for row in read_history(run) if (row["split"], row["name"]) == ("val", metric))
        curve.update({row["step"]: row["value"] for row in rows if row["step"] <= through})

    def tell(is_heartbeat: bool = False, queued: str = "", timed_out: str = "", **changes: Any) -> None:
        nonlocal told_at
        news.update(changes)
        once = {"is_heartbeat": is_heartbeat, "queued": queued, "timed_out": timed_out}
        report(news | once | {"curve": json.dumps(list(curve.items()))})
        told_at = time.monotonic()

    def watch(event: Event) -> None:
        if time.monotonic() - told_at > seconds(task.job.run.timeout) / 10:
            tell(is_heartbeat=True)
        if gauges:
            gauges.observe(event)
        if isinstance(event, Queued):
            tell(is_heartbeat=True, queued=event.text, has_machines=False)
        elif isinstance(event, Started):
            recall(event.step)
            tell(total_steps=event.total_steps, has_machines=True)
        elif isinstance(event, Validated):
            if metric not in (metrics := event.metrics):
                problem = f"tune.metric is {metric!r}, which this job does not report"
                news["fatal"] = f"{problem}; use one of {', '.join(metrics)}."
                raise InputError(news["fatal"])
            if not math.isfinite(metrics[metric]):
                raise RunError(f"It diverged: its {metric} is {metrics[metric]} at step {event.step}.")
            curve[event.step] = metrics[metric]
            tell(is_last=event.is_last)

    def train(console: Console) -> int:
        while True:
            try:
                return train_locked(task, run, console, threading.Event(), watch=watch, stop=stop).step
            except QueueTimeout as error:  # other trials may hold the machines, which only the search knows
                tell(is_heartbeat=True, timed_out=error.problem, has_machines=False)

    try:
        search = run.split()[0].split()[0].with_retries(seconds(task.job.run.timeout))
        if problem := problem_here(search, SEARCH_FILE, task.job.data.root):  # this node may have joined late
            news["fatal"] = problem
            raise TransientError(problem)
        require_usable_gpu()
        with progress_console() as console:  # the search's lock covers its trials
            recall(train(console))
        news.update(state="finished", total_steps=read_status(run).total_steps)
    except (InputError, RunError) as error:
        if not (isinstance(error, RunStopped) and stop.is_set()):  # else it has saved, and the next start continues it
            news.update(state="failed", error=str(error), is_retryable=isinstance(error, TransientError | RunStopped))
    tell(is_last=True)
