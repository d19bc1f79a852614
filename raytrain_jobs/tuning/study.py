"""The driver's side of a search: it starts or continues one, hands out trials, and records their results."""

import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from threading import Event
from typing import Any

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import flatten, seconds
from raytrain_jobs.console.text import printable
from raytrain_jobs.engine.run_setup import require_first_weights, resolve_job, sample_names
from raytrain_jobs.engine.sampling import Plan, check_worker_count
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.events import Queued
from raytrain_jobs.run_files import TRIALS
from raytrain_jobs.storage import records, stored
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tuning.analysis import wanted_repeats
from raytrain_jobs.tuning.population import Population
from raytrain_jobs.tuning.proposals import Proposer
from raytrain_jobs.tuning.space import applied, with_params

log = logging.getLogger(__name__)

_MAY_CHANGE = (
    "name",
    "data.root",
    "tune.trials",
    "tune.time_budget",
    "tune.concurrency",
    "tune.repeats",
    "tune.finalists",
)
# What a task makes of its data does not depend on these, so a search over them resolves the job once.
_APART_FROM_THE_DATA = ("optimizer", "schedule", "train", "seed", "data.augment.")
_RECORD_SECONDS = 30


def search_folder(job: Job) -> RunFolder:
    """A job that was trained before it is searched keeps its run."""
    storage = RunFolder.at(job.run.storage)
    is_taken = storage.child(job.name).is_run or storage.child(f"{job.name}-search").is_search
    return storage.child(f"{job.name}-search" if is_taken else job.name)


def new_search(task: TaskParts) -> records.Search:
    config, headline = task.job.tune, task.training.headline
    metric = config.metric or headline.name
    own_mode = "max" if headline.higher_is_better else "min"
    if metric == headline.name and config.mode not in (None, own_mode):
        raise InputError(f"tune.mode is {config.mode}, but the best {metric} is the {own_mode}; remove it.")
    mode = config.mode or (own_mode if metric == headline.name else "min" if metric.endswith("loss") else None)
    if mode is None:
        raise InputError(f"tune.metric is {metric}, so tune.mode must say whether its min or its max is best.")
    return records.Search.model_validate({"task": task.job.task, "metric": metric, "mode": mode})


def open_search(task: TaskParts, as_written: Job, folder: RunFolder, fresh: bool) -> records.Search:
    if (folder.is_file("") or folder.list()) and not folder.is_search:
        raise InputError(f"{folder.location} exists and is not a search; choose another name or run.storage.")
    search = records.read_search(folder) if folder.is_search and not fresh else None
    if search:
        before = stored.stored_values(folder)
        if search.task == as_written.task:  # then keys that a later release adds get their defaults
            before = stored.read_stored_job(folder, type(as_written)).model_dump()
        changes = stored.differences(flatten(before), flatten(as_written.model_dump()), _MAY_CHANGE)
        changes += stored.sample_changes(folder, sample_names(task))
        changes += stored.label_changes(folder, task.data.label_checksums())  # trials on other labels would not compare
        has_scores = any(trial.curve for trial in search.trials)
        if changes and has_scores:
            raise stored.refusal(folder, changes, "search")
        # So that mending a job whose trials all failed just works.
        if changes or not (has_scores or any(one.state == "running" or one.is_retryable for one in search.trials)):
            search = None
    if search is None:
        if folder.list():
            require_first_weights(as_written)
        stored.set_aside(folder, as_written)
        search = new_search(task)
    search.state, search.verdict = "running", None
    records.write_search(folder, search)
    stored.write_job(folder, as_written)
    stored.write_samples(folder, sample_names(task), task.data.label_checksums())
    stored.write_skipped(folder, task.skipped)
    return search


class Study:
    """`values` are the job file's. `task` is resolved, and `as_written` is its job from before."""

    def __init__(
        self, values: Mapping[str, Any], as_written: Job, task: TaskParts, folder: RunFolder, fresh: bool, lost: Event
    ) -> None:
        search = open_search(task, as_written, folder, fresh)
        self.job, self.folder, self.search, self.proposer = as_written, folder, search, Proposer(as_written, values)
        self.show: Callable[[records.Trial], None] = lambda trial: None
        self.queued: Callable[[Queued], None] = lambda event: None
        self.taken_over = lost
        self._values, self._task, plan = values, task, Plan.of(task)
        self.validations = math.ceil(plan.total_steps / plan.steps_between_validations)
        for trial in (trial for trial in (*search.trials, *search.repeats) if trial.is_retryable):
            trial.state, trial.error, trial.is_retryable = "running", None, False
        self._waiting = [trial for trial in search.trials if trial.state == "running"]
        self._began = time.monotonic() - search.seconds
        self._fatal: InputError | None = None
        self._has_queued_repeats = False
        self._population = Population(plan, values, search, folder) if as_written.tune.scheduler == "pbt" else None
        if self._population:
            self._population.make_copies(self.record)

    @property
    def searches_on(self) -> bool:
        return bool(self._waiting) or self.proposer.count > len(self.search.trials)

    @property
    def trials_left(self) -> int:
        """At the start. Which trials get repeated is known only later."""
        config, search = self.job.tune, self.search
        if not self.searches_on:
            return sum(repeat.state == "running" for repeat in wanted_repeats(self.job, search))
        new, repeats = max(0, self.proposer.count - len(search.trials)), config.repeats * (config.finalists + 1)
        return len(self._waiting) + new + repeats

    @property
    def is_out_of_time(self) -> bool:
        budget = self.job.tune.time_budget
        return budget is not None and time.monotonic() - self._began >= seconds(budget)

    def values_of(self, trial: records.Trial) -> dict[str, Any]:
        """Its job, unresolved."""
        more: dict[str, Any] = {"train.changes": trial.changes} if trial.changes else {}
        more |= {"seed": trial.seed} if isinstance(trial, records.Repeat) else {}
        return with_params(applied(self._values, self.search.first_params(trial))[0], more)

    def next_trial(self, placement: dict[str, Any], is_idle: bool) -> dict[str, Any] | None:
        """What a trial's process needs. Values that make no valid job are a failed trial that never runs.

        `is_idle` says that no trial is under way, which a round of PBT and the repeats wait for.
        """
        while self._waiting or self._queue_more(is_idle):
            trial = self._waiting.pop(0)
            try:
                job = self._resolved(trial)
                check_worker_count(job, placement["workers"])
            except InputError as error:
                self.conclude(trial.name, "failed", str(error))
                continue
            place = {"name": trial.name, "run.storage": str(self.folder.child(TRIALS).location)}
            job = job.with_values(place | {f"run.{key}": value for key, value in placement.items()})
            self.record()
            is_judged = not isinstance(trial, records.Repeat)
            return {
                "name": trial.name,
                "job": json.dumps(job.model_dump()),
                "metric": self.search.metric,
                "pauses_at": self._population.pauses_at if self._population and is_judged else None,
                "may_be_paused": self.job.tune.names_scheduler and is_judged,
            }
        return None

    def _queue_more(self, is_idle: bool) -> bool:
        search = self.search
        if len(search.trials) < self.proposer.count and (params := self.proposer.propose(search)) is not None:
            search.trials.append(records.Trial(name=f"trial-{len(search.trials):03d}", params=params))
            self._waiting = search.trials[-1:]
        elif is_idle and not self._has_queued_repeats:
            self._waiting = self._population.next_round(self.record) if self._population else []
            if not self._waiting:
                self._has_queued_repeats, repeats = True, wanted_repeats(self.job, search)
                search.repeats += [repeat for repeat in repeats if repeat not in search.repeats]
                self._waiting = [repeat for repeat in repeats if repeat.state == "running"]
        return bool(self._waiting)

    def _resolved(self, trial: records.Trial) -> Job:
        values = self.values_of(trial)
        if all(key.startswith(_APART_FROM_THE_DATA) for key in trial.params):
            resolved = flatten(self._task.job.model_dump())
            settled = {key: resolved[key] for key in self._task.keys_from_data}
            return build_task(with_params(values, settled)).job
        return resolve_job(build_task(values)).job  # which finds the scan of the files in the cache

    def observe(self, name: str, report: Mapping[str, Any]) -> None:
        trial = self.trial_named(name)
        if report.get("queued"):
            self.queued(Queued(f"{name}: {report['queued']}"))
        if report.get("is_heartbeat"):
            return
        before, trial.curve = trial.curve, [(step, score) for step, score in json.loads(report["curve"])]
        trial.total_steps = report["total_steps"]
        if report.get("fatal"):
            self._fatal = InputError(report["fatal"])
        if trial.curve != before or report["state"] != "running":
            self.conclude(name, report["state"], report.get("error"), report.get("is_retryable", False))

    def conclude(self, name: str, state: records.State, error: str | None = None, is_retryable: bool = False) -> None:
        trial = self.trial_named(name)
        if trial.state == "running":
            trial.state, trial.error, trial.is_retryable = state, error and printable(error), is_retryable
            self.record()
            self.show(trial)

    def should_end(self) -> bool:
        if time.monotonic() - self._began - self.search.seconds > _RECORD_SECONDS:
            self.record()
        return bool(self._fatal) or self.is_out_of_time or self.taken_over.is_set()

    def raise_fatal(self) -> None:
        if self.taken_over.is_set():
            raise RunError("Another driver has taken this search over.")
        if self._fatal:
            raise self._fatal

    def record(self) -> None:
        self.search.seconds = round(time.monotonic() - self._began, 1)
        if not self.taken_over.is_set():
            records.write_search(self.folder, self.search)

    def trial_named(self, name: str) -> records.Trial:
        return next(trial for trial in (*self.search.trials, *self.search.repeats) if trial.name == name)
