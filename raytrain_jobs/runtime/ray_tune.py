"""Runs a study's trials under Ray Tune, whose schedulers stop the poor ones."""

import gc
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler
from ray.tune.search import Searcher

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.errors import RunError
from raytrain_jobs.runtime.process import environment, stop_on_signals
from raytrain_jobs.runtime.ray_cluster import fit_workers, ray_errors_explained, ray_for, release_abandoned_groups
from raytrain_jobs.runtime.ray_probe import probe_nodes
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import Search, State, Trial

log = logging.getLogger(__name__)
TrialFunction = Callable[[dict[str, Any], Callable[[dict[str, Any]], None]], None]
_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
_MOST_VALIDATIONS = 10**6
_RELEASE_SECONDS = 5


class TrialSource(Protocol):
    job: Job
    folder: RunFolder
    search: Search

    @property
    def trials_left(self) -> int: ...
    def next_trial(self, placement: dict[str, Any]) -> dict[str, Any] | None: ...
    def observe(self, name: str, report: Mapping[str, Any]) -> Trial: ...
    def conclude(self, name: str, state: State, error: str | None = None, is_retryable: bool = False) -> None: ...
    def should_end(self) -> bool: ...


def run_study(study: TrialSource, trial_function: TrialFunction) -> bool:
    """Returns False if a signal stopped it."""
    job, config = study.job, study.job.tune
    workers = max(1, job.run.worker_range[0])
    with ray_errors_explained(), ExitStack() as stack:
        is_private = stack.enter_context(ray_for(job))
        wanted = min(config.concurrency or study.trials_left, study.trials_left)
        cpus, use_gpu, room = fit_workers(job.run, is_private, workers, wanted * workers)
        probe_nodes(study.folder, job.data.root)
        # Ray Train takes longer to start than many a trial, so a trial of one worker is that worker.
        placement = {"workers": 0 if workers == 1 else workers, "cpus": cpus, "gpu": use_gpu}
        resources = {"cpu": cpus, "gpu": int(use_gpu)} if workers == 1 else {"memory": 10**8}
        stop = stack.enter_context(stop_on_signals())
        session = _Session(study, placement, min(wanted, room // workers), stop.is_set)
        log.info("%d trials to go, %d at a time.", study.trials_left, session.concurrency)
        stack.callback(release_abandoned_groups)
        stack.callback(_session.reset, _session.set(session))
        stack.enter_context(environment(_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(session.concurrency)}))

        def trial(config: dict[str, Any]) -> None:
            _run_trial(trial_function, config)

        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-jobs-", ignore_cleanup_errors=True))
        failures = tune.FailureConfig(max_failures=job.run.retries)
        tune.Tuner(
            tune.with_resources(trial, resources),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(),
                scheduler=_Scheduler(),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch, stop=_Stopper(), failure_config=failures, callbacks=[_Failures()], verbose=0
            ),
        ).fit()
        if session.is_starved:
            problem = f"No trial has started or made progress within run.timeout ({job.run.timeout})."
            raise RunError(f"{problem} The same command continues the search.")
        return not stop.is_set()


def _run_trial(trial_function: TrialFunction, config: dict[str, Any]) -> None:
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "120"  # for a stopped trial to clear up before the next begins
    gc.collect()  # what the trial before left in this process
    trial_function(config, tune.report)


class _Key(NamedTuple):
    """All that Ray's schedulers need of a trial, so that they can also be told of those of earlier starts."""

    trial_id: str


class _Session:
    def __init__(
        self, study: TrialSource, placement: dict[str, Any], concurrency: int, is_stopped: Callable[[], bool]
    ) -> None:
        self.study, self.placement, self.concurrency, self.is_stopped = study, placement, concurrency, is_stopped
        self.live: set[str] = set()
        self.busy_at = self.released_at = time.monotonic()
        self.is_starved = False
        config, common = study.job.tune, {"time_attr": "validation", "metric": "score", "mode": study.search.mode}
        self._rule = FIFOScheduler()
        if config.scheduler == "asha":
            self._rule = ASHAScheduler(
                **common, max_t=_MOST_VALIDATIONS, grace_period=config.grace, reduction_factor=config.reduction_factor
            )
        elif config.scheduler == "median":
            self._rule = MedianStoppingRule(**common, grace_period=config.grace, min_time_slice=math.inf)
        self._told: dict[str, int] = {}
        for trial in study.search.trials:
            self.is_poor(trial)

    def is_poor(self, trial: Trial) -> bool:
        """Tells the rule of the validations that it has not seen."""
        key, decisions, controller = _Key(trial.name), [], SimpleNamespace(get_live_trials=list)
        if trial.name not in self._told:
            self._rule.on_trial_add(controller, key)
        for number in range(self._told.setdefault(trial.name, 0), len(trial.curve)):
            result = {"validation": number + 1, "score": trial.curve[number][1]}
            decisions.append(self._rule.on_trial_result(controller, key, result))
            self._told[trial.name] = number + 1
        return TrialScheduler.STOP in decisions


# Tune copies and pickles the objects below, so they cannot be handed the session.
_session: ContextVar[_Session] = ContextVar("session")


class _Searcher(Searcher):
    def suggest(self, trial_id: str) -> Any:
        session = _session.get()
        if len(session.live) >= session.concurrency:
            return None
        if (config := session.study.next_trial(session.placement)) is None:
            return Searcher.FINISHED
        session.live.add(trial_id)
        return config

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        _session.get().live.discard(trial_id)

    def save(self, checkpoint_path: str) -> None:
        """The study keeps its own record."""


class _Scheduler(FIFOScheduler):
    def on_trial_result(self, tune_controller: object, trial: TuneTrial, result: dict[str, Any]) -> str:
        session = _session.get()
        session.busy_at = time.monotonic()
        ours = session.study.observe(trial.config["name"], result)
        # The job as written runs to its end, or nobody would know what the search gained.
        may_stop = ours.state == "running" and not result["is_last"] and ours is not session.study.search.trials[0]
        if session.is_poor(ours) and may_stop:
            session.study.conclude(ours.name, "stopped")
            return TrialScheduler.STOP
        return TrialScheduler.CONTINUE


class _Failures(tune.Callback):
    def on_trial_error(self, iteration: int, trials: object, trial: TuneTrial, **info: object) -> None:
        cause = str(trial.get_error()).strip().splitlines()[-1][:300]
        error = f"Its process was lost, and run.retries are used up: {cause}"
        _session.get().study.conclude(trial.config["name"], "failed", error, is_retryable=True)


class _Stopper(tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        session = _session.get()
        # Tune may kill a trial's process before that has given its workers back.
        if session.placement["workers"] and time.monotonic() - session.released_at > _RELEASE_SECONDS:
            release_abandoned_groups()
            session.released_at = time.monotonic()
        session.is_starved = time.monotonic() - session.busy_at > seconds(session.study.job.run.timeout)
        return session.is_starved or session.is_stopped() or session.study.should_end()
