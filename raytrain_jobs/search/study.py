"""The driver's side of a search: it hands out trials, and records all that they report."""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import flatten, seconds
from raytrain_jobs.console.tables import printable
from raytrain_jobs.engine.opening import resolve_job
from raytrain_jobs.engine.plan import check_worker_count
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.search.space import Proposer, with_params
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.search import TRIALS, Search, Trial, write_search
from raytrain_jobs.tasks import build_task

log = logging.getLogger(__name__)
# What a task makes of its data does not depend on these, so a search over them resolves the job once.
_APART_FROM_THE_DATA = ("optimizer", "schedule", "train", "seed", "data.augment.")
_RECORD_SECONDS = 30


class Study:
    def __init__(
        self,
        values: Mapping[str, Any],
        as_written: Job,
        task: Task,
        folder: RunFolder,
        search: Search,
        taken_over: threading.Event,
    ) -> None:
        self.job, self.folder, self.search, self.proposer = as_written, folder, search, Proposer(as_written)
        self.show: Callable[[Trial], None] = lambda trial: None
        self.taken_over = taken_over
        self._values, self._task = values, task
        for trial in (trial for trial in search.trials if trial.may_pass):
            trial.state, trial.error, trial.may_pass = "running", None, False
        self._waiting = [trial for trial in search.trials if trial.state == "running"]
        self._began = time.monotonic() - search.seconds
        self._fatal: InputError | None = None

    @property
    def trials_left(self) -> int:
        return len(self._waiting) + max(0, self.proposer.count - len(self.search.trials))

    @property
    def is_out_of_time(self) -> bool:
        budget = self.job.tune.time_budget
        return budget is not None and time.monotonic() - self._began >= seconds(budget)

    def values_of(self, trial: Trial) -> dict[str, Any]:
        """Its job, unresolved."""
        return with_params(self._values, {} if trial is self.search.trials[0] else trial.params)

    def next_trial(self, placement: dict[str, Any]) -> dict[str, Any] | None:
        """What a trial's process needs. Values that make no valid job are a failed trial that never runs."""
        while self.trials_left:
            if self._waiting:
                trial = self._waiting.pop(0)
            else:
                trial = Trial(name=f"trial-{len(self.search.trials):03d}", params=self.proposer.propose(self.search))
                self.search.trials.append(trial)
            try:
                job = self._resolved(trial)
                check_worker_count(job, placement["workers"])
            except InputError as error:
                self.conclude(trial.name, "failed", str(error))
                continue
            job.name, job.run.storage = trial.name, str(self.folder.child(TRIALS).location)
            job.run = job.run.model_copy(update=placement)
            self.record()
            return {"name": trial.name, "job": json.dumps(job.model_dump()), "metric": self.search.metric}
        return None

    def _resolved(self, trial: Trial) -> Job:
        values = self.values_of(trial)
        if all(key.startswith(_APART_FROM_THE_DATA) for key in trial.params):
            written = flatten(self.job.model_dump())
            settled = {
                key: value for key, value in flatten(self._task.job.model_dump()).items() if value != written.get(key)
            }
            return build_task(with_params(values, settled)).job
        resolve_job(task := build_task(values))  # which finds the scan of the files in the cache
        return task.job

    def observe(self, name: str, report: Mapping[str, Any]) -> Trial:
        trial = self._trial(name)
        if report.get("is_heartbeat"):
            return trial
        trial.curve, trial.total_steps = (
            [(step, score) for step, score in json.loads(report["curve"])],
            report["total_steps"],
        )
        if report.get("fatal"):
            self._fatal = InputError(report["fatal"])
        self.conclude(name, report["state"], report.get("error"), report.get("may_pass", False))
        return trial

    def conclude(self, name: str, state: Any, error: str | None = None, may_pass: bool = False) -> None:
        trial = self._trial(name)
        if trial.state == "running":
            trial.state, trial.error, trial.may_pass = state, error and printable(error), may_pass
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
            write_search(self.folder, self.search)

    def _trial(self, name: str) -> Trial:
        return next(trial for trial in self.search.trials if trial.name == name)
