import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.train import check_placement
from raytrain_jobs.commands.trial import run_trial
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.console.messages import log_file, progress_console
from raytrain_jobs.console.search import SearchDisplay
from raytrain_jobs.engine.opening import resolve_job
from raytrain_jobs.engine.plan import Plan
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import RunError, RunStopped
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.search.opening import new_search, open_search, search_folder
from raytrain_jobs.search.results import BEST_FILE, write_results
from raytrain_jobs.search.space import Proposer, check_space
from raytrain_jobs.search.study import Study
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.search import Trial, trial_folder
from raytrain_jobs.storage.trackers.forwarding import remote_trackers
from raytrain_jobs.tasks import build_task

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
        as_written = task.job.model_copy(deep=True)
        resolve_job(task)
        _warn_of_few_validations(task)
        try:
            folder = search_folder(as_written)
            with locked(folder, take_over) as taken_over:
                log.info("Search folder: %s", folder.location)
                folder = folder.patient(seconds(as_written.run.timeout))
                study = Study(
                    values, as_written, task, folder, open_search(task, as_written, folder, fresh), taken_over
                )
                with log_file(folder, capture_output=True), SearchDisplay(console, study.search) as display:
                    study.show = display.show
                    _run(study)
        except OSError as error:
            raise explain_fault(error, as_written) from error
    return _result(study)


def check_search(task: Task, values: dict[str, Any]) -> None:
    """All that needs no data."""
    check_placement(task.job)
    check_space(task.job, values)
    new_search(task)
    Proposer(task.job)


def _warn_of_few_validations(task: Task) -> None:
    plan, config = Plan.of(task), task.job.tune
    if config.scheduler and plan.total_steps <= config.grace * (task.job.train.validate_every or plan.steps_per_epoch):
        log.warning("No trial can be stopped early, as none validates before its end; lower train.validate_every.")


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
    if search.state == "stopped":
        raise RunStopped("Stopped. The same command continues the search.")
    if study.is_out_of_time:
        log.warning("tune.time_budget is used up. With a larger one, the same command continues the search.")
    if search.state == "failed":
        causes = Counter(trial.error for trial in search.trials if trial.error).most_common(3)
        listed = "".join(f"\n  {count} of {len(search.trials)}: {cause}" for cause, count in causes)
        raise RunError(
            f"Every trial failed:{listed}"
            if causes
            else "No trial reached a validation within tune.time_budget; raise it."
        )


def _result(study: Study) -> TuneResult:
    search = study.search

    def described(trial: Trial) -> dict[str, Any]:
        state = "interrupted" if trial.state == "running" else trial.state
        found = {
            "state": state,
            "score": search.score(trial),
            "step": trial.step,
            "run": trial_folder(study.folder, trial).location,
        }
        return trial.model_dump(exclude={"curve", "may_pass"}) | found

    trials = [described(trial) for trial in search.trials]
    best = next(row for row, trial in zip(trials, search.trials, strict=True) if trial is search.best)
    return TuneResult(study.folder.location, search.metric, trials, best, study.folder.child(BEST_FILE).location)
