"""Runs a study's trials under Ray Tune, whose schedulers stop the poor ones."""

import gc
import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Protocol

import ray
from ray import tune
from ray.actor import ActorHandle
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.errors import InputError, QueueTimeout, RunError
from raytrain_jobs.events import Queued
from raytrain_jobs.runtime import ray_compat
from raytrain_jobs.runtime.placement import Placement, place
from raytrain_jobs.runtime.process import environment, stop_on_signals
from raytrain_jobs.runtime.ray_cluster import ray_errors_explained, ray_for
from raytrain_jobs.runtime.ray_mailbox import start_mailbox, stop_requests
from raytrain_jobs.runtime.ray_probe import probe_nodes
from raytrain_jobs.runtime.ray_queue import Queue
from raytrain_jobs.runtime.ray_schedulers import Judge, build_scheduler
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import Search, State, Trial
from raytrain_jobs.storage.scratch import scratch_folder

log = logging.getLogger(__name__)
TrialFunction = Callable[[dict[str, Any], Callable[[dict[str, Any]], None], threading.Event], None]
"""Takes the trial's config, a way to report, and an event that asks it to save and stop."""
_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
_RELEASE_SECONDS = 5
_MOST_WAITING = 16  # as in Tune's own random search
_SAVE_SECONDS = 45  # of the minute that a submitted job gets to stop


class TrialSource(Protocol):
    job: Job
    folder: RunFolder
    search: Search

    @property
    def trials_left(self) -> int: ...
    @property
    def searches_on(self) -> bool: ...
    @property
    def validations(self) -> int: ...
    def next_trial(self, placement: dict[str, Any], is_idle: bool) -> dict[str, Any] | None: ...
    def trial_named(self, name: str) -> Trial: ...
    def observe(self, name: str, report: Mapping[str, Any]) -> None: ...
    def conclude(self, name: str, state: State, error: str | None = None, is_retryable: bool = False) -> None: ...
    def queued(self, event: Queued) -> None: ...
    def should_end(self) -> bool: ...


def run_study(study: TrialSource, trial_function: TrialFunction) -> bool:
    """Returns False if a signal stopped it."""
    job, config = study.job, study.job.tune
    workers = max(1, job.run.worker_range[0])
    # Ray Train takes longer to start than many a trial, so a trial of one worker is that worker.
    trial_job = job.with_values({"run.workers": workers} | ({"run.placement_strategy": "PACK"} if workers == 1 else {}))
    with ray_errors_explained(), ExitStack() as stack:
        cluster = stack.enter_context(ray_for(job.run))
        wanted = min(config.concurrency or study.trials_left, study.trials_left)
        placement = place(trial_job, cluster, runs_at_once=wanted)
        probe_nodes(study.folder, job.data.root, placement)
        stack.enter_context(stop_on_signals(stop := threading.Event()))
        mailbox = start_mailbox(mailbox_name := f"raytrain-jobs-{uuid.uuid4().hex}")
        stack.callback(ray.kill, mailbox)
        session = _Session(study, placement, max(1, min(wanted, placement.groups(cluster))), stop, mailbox)
        log.info("%d trials to go, %d at a time.", study.trials_left, session.concurrency)
        stack.callback(ray_compat.release_abandoned_groups)
        stack.callback(_session.reset, _session.set(session))
        stack.enter_context(environment(_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(session.most_unpaused)}))

        def trial(config: dict[str, Any]) -> None:
            _run_trial(trial_function, config, mailbox_name)

        scratch = str(stack.enter_context(scratch_folder()))
        failures = tune.FailureConfig(max_failures=job.run.retries)
        tune.Tuner(
            tune.with_resources(trial, _trial_resources(placement)),
            tune_config=tune.TuneConfig(
                search_alg=_Searcher(),
                scheduler=_Scheduler(),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch, stop=_Stopper(), failure_config=failures, callbacks=[_Watch()], verbose=0
            ),
        ).fit()
        if session.error:
            raise session.error
        return not stop.is_set()


def _trial_resources(placement: Placement) -> tune.PlacementGroupFactory:
    if placement.least > 1:  # the trial only drives a TorchTrainer, which places the workers
        return tune.PlacementGroupFactory([{"memory": 10**8}])
    selector = placement.settings.label_selector
    return tune.PlacementGroupFactory([placement.bundle], bundle_label_selector=[selector] if selector else None)


def _run_trial(trial_function: TrialFunction, config: dict[str, Any], mailbox_name: str) -> None:
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "120"  # for a stopped trial to clear up before the next begins
    if config["is_replay"]:  # the driver has its scores, and shows them to the scheduler when Tune passes this on
        tune.report({})
        return
    gc.collect()  # what the trial before left in this process
    with stop_requests(ray.get_actor(mailbox_name)) as stop:
        trial_function(config, tune.report, stop)


class _Session:
    def __init__(
        self, study: TrialSource, placement: Placement, concurrency: int, stop: threading.Event, mailbox: ActorHandle
    ) -> None:
        self.study, self.placement, self.concurrency, self.stop = study, placement, concurrency, stop
        self.live: set[str] = set()
        self.statuses: list[str] = []
        """Of Tune's live trials."""
        self.training: set[str] = set()
        """Those that hold machines."""
        self.busy_at = self._released_at = time.monotonic()
        self._trained_at = -math.inf
        self.error: RunError | InputError | None = None
        self._mailbox, self._queue, self._saved_by = mailbox, Queue(placement, study.queued), math.inf
        search, config = study.search, study.job.tune
        self.judge = Judge(build_scheduler(study.job, search, study.validations), search.metric)
        self.most_unpaused = concurrency
        if config.names_scheduler and config.concurrency is None and placement.least == 1:
            # HyperBand and its like compare live trials, so more are handed out, and the machines hold them back.
            # A searcher that learns from results is asked as late as can be.
            self.most_unpaused += _MOST_WAITING if config.search == "random" else 1
        is_judged = config.scheduler not in (None, "pbt")
        ended = [trial.name for trial in search.trials if trial.state != "running" and trial.curve]
        self.replays = ended if is_judged and study.searches_on else []
        """Trials of an earlier start. The scheduler learns of them as of any other, so it needs no saved state."""

    def next_config(self) -> dict[str, Any] | None:
        if self.replays:
            return {"name": self.replays.pop(0), "is_replay": True}
        config = self.study.next_trial(self.trial_settings, is_idle=not self.live)
        self.busy_at = time.monotonic() if config else self.busy_at  # it may have copied runs
        return config and config | {"is_replay": False}

    @property
    def unpaused(self) -> int:
        return len(self.live) - self.statuses.count(TuneTrial.PAUSED)

    @property
    def trial_settings(self) -> dict[str, Any]:
        """Under `run`, for each trial."""
        placement = self.placement
        settled = {"workers": 0 if placement.least == 1 else placement.least, "cpus": placement.cpus}
        return settled | {"gpu": placement.use_gpu} | ({} if placement.use_gpu else {"gpu_share": 1.0})

    def follow_queue(self, trial_id: str, report: Mapping[str, Any]) -> None:
        """A trial of several workers queues by itself. It may wait as long as it is other trials that it waits for."""
        self.busy_at = time.monotonic()
        (self.training.add if report["has_machines"] else self.training.discard)(trial_id)
        if self.training:
            self._trained_at = self.busy_at
        if report["timed_out"] and self.busy_at - self._trained_at > self._queue.limit_seconds:
            self.error = QueueTimeout(report["timed_out"])

    def is_over(self) -> bool:
        now = time.monotonic()
        # Tune may kill a trial's process before that has given its workers back.
        if self.placement.least > 1 and now - self._released_at > _RELEASE_SECONDS:
            ray_compat.release_abandoned_groups()
            self._released_at = now
        if self.stop.is_set():
            if self._saved_by == math.inf:
                self._saved_by = now + _SAVE_SECONDS
                self._mailbox.collect.remote(stop=True)
            return TuneTrial.RUNNING not in self.statuses or now > self._saved_by
        try:
            self._check_progress()
        except RunError as error:
            self.error = error
        return self.error is not None or self.study.should_end()

    def _check_progress(self) -> None:
        if set(self.statuses) - {TuneTrial.PAUSED} == {TuneTrial.PENDING} and not ray_compat.has_machines(None):
            self.busy_at = time.monotonic()
            self._queue.wait()
            return
        self._queue.leave()
        if time.monotonic() - self.busy_at > seconds(limit := self.study.job.run.timeout):
            problem = f"No trial has started or made progress within run.timeout ({limit})."
            raise RunError(f"{problem} The same command continues the search.")


# Tune copies and pickles the objects below, so they cannot be handed the session.
_session: ContextVar[_Session] = ContextVar("session")


class _Searcher(Searcher):
    def suggest(self, trial_id: str) -> Any:
        session = _session.get()
        if session.stop.is_set() or session.error:
            return Searcher.FINISHED
        if session.unpaused >= session.most_unpaused:
            return None
        try:
            config = session.next_config()
        except (InputError, RunError) as error:
            session.error, config = error, None
        if config is None:  # on None with no live trial, Tune would wait for one and never ask the stopper again
            return None if session.live else Searcher.FINISHED
        session.live.add(trial_id)
        return config

    def on_trial_complete(self, trial_id: str, result: object = None, error: bool = False) -> None:
        _session.get().live.discard(trial_id)
        _session.get().training.discard(trial_id)

    def save(self, checkpoint_path: str) -> None:
        """The study keeps its own record."""


class _Scheduler(FIFOScheduler):
    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        session = _session.get()
        if any(ours.name == trial.config["name"] for ours in session.study.search.trials):  # and so is no repeat
            session.judge.add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        session, study, is_replay = _session.get(), _session.get().study, trial.config["is_replay"]
        ours = study.trial_named(trial.config["name"])
        if is_replay:
            session.busy_at = time.monotonic()
        else:
            session.follow_queue(trial.trial_id, result)
            study.observe(ours.name, result)
        is_ending = not is_replay and (ours.state != "running" or result["is_last"])
        # The job as written runs to its end, or nobody would know what the search gained.
        decision = session.judge.decide(tune_controller, trial, ours.curve, is_ending or ours is study.search.trials[0])
        if decision == TrialScheduler.STOP:
            study.conclude(ours.name, "stopped")
        elif decision == TrialScheduler.PAUSE:
            session.training.discard(trial.trial_id)
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: TuneTrial, result: object = None) -> None:
        session = _session.get()
        if session.judge.is_deciding:
            session.study.conclude(trial.config["name"], "stopped")
        session.judge.end(tune_controller, trial)

    on_trial_remove = on_trial_complete

    def on_trial_error(self, tune_controller: Any, trial: TuneTrial) -> None:
        _session.get().judge.end(tune_controller, trial, has_failed=True)

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        session = _session.get()
        chosen = session.judge.choose(tune_controller)
        is_held_back = chosen and chosen.status == TuneTrial.PAUSED and session.unpaused >= session.most_unpaused
        return None if is_held_back else chosen


class _Watch(tune.Callback):
    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: object) -> None:
        _session.get().statuses = [trial.status for trial in trials if not trial.is_finished()]

    def on_trial_error(self, iteration: int, trials: object, trial: TuneTrial, **info: object) -> None:
        cause = str(trial.get_error()).strip().splitlines()[-1][:300]
        error = f"Its process was lost, and run.retries are used up: {cause}"
        _session.get().study.conclude(trial.config["name"], "failed", error, is_retryable=True)


class _Stopper(tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return _session.get().is_over()
