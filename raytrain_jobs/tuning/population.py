"""Population-based training (PBT), in rounds: all trials reach a validation, and then the weak copy the strong.

Tune's own PBT keeps its state in pickles, draws from the global generator and needs Tune's checkpoints. These rounds
follow from the seed and the record alone, so a search that was killed ends as an unbroken one does.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from raytrain_jobs import run_files
from raytrain_jobs.config.job import Job
from raytrain_jobs.config.search import Dimension, PbtSection
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.errors import InputError, RunError, TransientError
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import Search, Takeover, Trial, trial_folder
from raytrain_jobs.storage.weights import newest_checkpoint
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tuning.space import MOST_DRAWS, Params, applied, draw, short, with_params

_RECORDS = (run_files.JOB_FILE, run_files.SAMPLES_FILE, run_files.LABELS_FILE, run_files.SKIPPED_FILE)
_RESULTS = (run_files.WEIGHTS, run_files.METRICS, run_files.VALIDATION, run_files.TIMING_FILE)


def check_population(job: Job, count: int) -> None:
    for key in job.tune.space:
        if reason := job.why_fixed(key):
            problem = f"tune.space has {key}, which cannot change during a run ({reason})"
            raise InputError(f"{problem}; remove it, or use another tune.scheduler than pbt.")
    if job.train.changes:
        raise InputError("tune.scheduler is pbt, which writes train.changes itself; remove them.")
    if count < 2:
        raise InputError("tune.scheduler is pbt, which needs a population; set tune.trials to at least 2.")


class Population:
    def __init__(self, plan: Plan, values: Mapping[str, Any], search: Search, folder: RunFolder) -> None:
        self._plan, self._values, self._search, self._folder = plan, values, search, folder
        self._config = plan.job.tune

    @property
    def pauses_at(self) -> int | None:
        """The step at which this round ends. None for the last."""
        every = self._plan.steps_between_validations
        steps = range(self._config.grace * every, self._plan.total_steps, self._config.pbt.interval * every)
        return next((step for step in steps if step > self._search.judged_step), None)

    def next_round(self, record: Callable[[], None]) -> list[Trial]:
        """While no trial runs. Returns those that are to train on."""
        search, step = self._search, self.pauses_at
        if lost := next((trial for trial in search.trials if trial.is_retryable), None):
            raise TransientError(f"{lost.name} has failed: {lost.error} The same command continues the search.")
        alive = [trial for trial in search.trials if trial.state == "running"]
        if step is None or not alive:
            return []
        if behind := [trial for trial in alive if trial.step < step]:
            return behind
        self.judge(step)
        record()  # first, since a copy can be made again, and a decision could not once runs have been replaced
        self.make_copies(record)
        return [trial for trial in search.trials if trial.state == "running"]

    def judge(self, step: int) -> None:
        search, random = self._search, np.random.RandomState([self._plan.job.seed % 2**32, step, 1])
        alive = [trial for trial in search.trials if trial.state == "running"]
        alive.sort(key=lambda trial: -search.sign * trial.curve[-1][1])
        failed = [trial for trial in search.trials if trial.state == "failed"]
        size = len(alive) + len(failed)
        count = min(math.ceil(size * self._config.pbt.quantile), size // 2)
        strong = alive[: max(1, count)]
        for trial in failed + alive[len(strong) :][::-1][: max(0, count - len(failed))]:
            if not self._has_the_best_weights(trial):
                self._take_over(trial, strong[random.randint(len(strong))], step, random)
        search.judged_step = step

    def _has_the_best_weights(self, trial: Trial) -> bool:
        """From an earlier validation, and in no other trial's folder."""
        search = self._search
        others = [search.score(other) for other in search.trials if other is not trial and other.state != "failed"]
        own = search.score(trial) if trial.state != "failed" else None
        return own is not None and all(other is None or search.sign * (own - other) > 0 for other in others)

    def _take_over(self, trial: Trial, donor: Trial, step: int, random: np.random.RandomState) -> None:
        search, first = self._search, self._search.first_params(donor)
        params, changes = donor.params, donor.changes
        for _ in range(MOST_DRAWS):
            space = self._config.space.items()
            tried = {key: _perturbed(donor.params.get(key), one, self._config.pbt, random) for key, one in space}
            with suppress(InputError):
                tried = applied(self._values, tried)[1]
                changed: Params = {key: value for key, value in tried.items() if value != donor.params.get(key)}
                more = [{"step": step, "values": changed}] if changed else []
                build_task(with_params(applied(self._values, first)[0], {"train.changes": donor.changes + more}))
                params, changes = tried, donor.changes + more
                break
        shared = max((one.step for one in search.takeovers if one.trial == trial.name), default=0)
        given_up = [point for point in trial.curve if point[0] >= shared]
        takeover = Takeover(step=step, trial=trial.name, donor=donor.name, params=params, given_up=given_up)
        search.takeovers.append(takeover)
        trial.first_params, trial.params, trial.changes = dict(first), dict(params), list(changes)
        trial.curve, trial.state, trial.error, trial.copies = list(donor.curve), "running", None, donor.name

    def make_copies(self, record: Callable[[], None]) -> None:
        by_name = {trial.name: trial for trial in self._search.trials}
        for trial in by_name.values():
            if trial.copies:
                _copy_run(trial_folder(self._folder, by_name[trial.copies]), trial_folder(self._folder, trial))
                trial.copies = None
                record()


def _perturbed(value: Any, dimension: Dimension, config: PbtSection, random: np.random.RandomState) -> Any:
    values, is_listed = dimension.values, dimension.kind in ("choice", "grid")
    if random.random_sample() < config.resample or not (value in values if is_listed else type(value) in (int, float)):
        return draw(dimension, random)
    if is_listed:
        return values[min(max(values.index(value) + random.choice([-1, 1]), 0), len(values) - 1)]
    moved = value * config.factors[random.randint(len(config.factors))]
    return min(max(round(moved), values[0]), values[1]) if dimension.integer else short(moved, values)


def _copy_run(source: RunFolder, target: RunFolder) -> None:
    """All that continuing needs. The logs stay the target's own."""
    if (checkpoint := newest_checkpoint(source)[0]) is None:
        raise RunError(f"{source.location} has no whole checkpoint to pass on; restore it, or pass --fresh.")
    for name in (*_RESULTS, run_files.CHECKPOINTS, run_files.PREVIEWS):
        target.delete(name)
    for name in (run_files.STATUS_FILE, *_RECORDS, *_RESULTS, checkpoint):
        for file in [name] if source.is_file(name) else source.list(name):
            target.write(file, source.read(file))
