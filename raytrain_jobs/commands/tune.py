"""`tune`."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.training import check_settings, continued
from raytrain_jobs.commands.trial import run_trial
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.console.progress import SearchDisplay, log_file, progress_console
from raytrain_jobs.console.status_lines import SearchStatusLines
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.errors import RunError, RunStopped
from raytrain_jobs.events import Queued
from raytrain_jobs.reports.page import write_search_report
from raytrain_jobs.run_files import BEST_JOB_FILE
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.records import Trial, trial_folder
from raytrain_jobs.storage.trackers.forwarding import remote_trackers
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tuning.population import check_population
from raytrain_jobs.tuning.proposals import Proposer
from raytrain_jobs.tuning.results import write_results
from raytrain_jobs.tuning.space import check_space
from raytrain_jobs.tuning.study import Study, new_search, search_folder

log = logging.getLogger(__name__)
_ANY_LENGTH = 10**4


@dataclass(frozen=True)
class TuneResult:
    run: Path | str
    """The search's folder."""
    metric: str
    trials: list[dict[str, Any]]
    """`name`, `state`, `params`, `score`, `step`, `total_steps`, `error`, `changes` and `run`, in their order."""
    best: dict[str, Any]
    best_job: Path | str
    effects: dict[str, float]
    """By parameter, the largest first: the share of the variance in the trials' ranks that it explains."""
    takeovers: list[dict[str, Any]]
    """With pbt: `step`, `trial`, `donor` and `params`."""
    verdict: dict[str, Any] | None
    """With `tune.repeats`: `finalist`, `means`, `gain`, `noise`, and all that as a `sentence`."""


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
    job, search, proposer = task.job, new_search(task), Proposer(task.job, values)
    if job.tune.scheduler == "pbt":
        check_population(job, proposer.count)
    # Most searches are checked without the time that importing Ray takes.
    if job.tune.search != "random":
        from raytrain_jobs.runtime.ray_searchers import check_searcher

        check_searcher(job, search)
    if job.tune.names_scheduler:
        from raytrain_jobs.runtime.ray_schedulers import build_scheduler

        build_scheduler(job, search, validations=_ANY_LENGTH)


def _warn_of_few_validations(task: TaskParts) -> None:
    plan, config = Plan.of(task), task.job.tune
    if config.scheduler and plan.total_steps <= config.grace * plan.steps_between_validations:
        log.warning(
            "No trial can be stopped or replaced, as none validates before its end; lower train.validate_every."
        )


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
        return trial.model_dump(include={"name", "params", "total_steps", "error", "changes"}) | found

    trials = [described(trial) for trial in search.trials]
    best = next(row for row, trial in zip(trials, search.trials, strict=True) if trial is search.best)
    return TuneResult(
        run=study.folder.location,
        metric=search.metric,
        trials=trials,
        best=best,
        best_job=study.folder.child(BEST_JOB_FILE).location,
        effects=search.effects,
        takeovers=[takeover.model_dump(exclude={"given_up"}) for takeover in search.takeovers],
        verdict=search.verdict.model_dump(exclude={"best"}) | {"sentence": search.verdict.sentence}
        if search.verdict
        else None,
    )
