"""Checks a search space against the job's schema, and proposes values from it."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np

from raytrain_jobs.config.job import Dimension, Job
from raytrain_jobs.config.loading import set_value
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.records import Search
from raytrain_jobs.tasks import build_task

_USUAL_TRIALS = 12
_RANDOM_BEFORE_OPTUNA = 5


def with_params(values: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    changed = copy.deepcopy(dict(values))
    changed.pop("tune", None)
    for key, value in params.items():
        set_value(changed, key, copy.deepcopy(value))
    return changed


def value_at(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values


def check_space(job: Job, values: Mapping[str, Any]) -> None:
    """Each bound and choice must make a valid job: by itself, or with some values of the other keys."""
    space = job.tune.space
    if not space:
        example = "tune: {space: {optimizer.lr: {log_uniform: [1e-4, 1e-2]}}}"
        raise InputError(f"tune.space is missing; add one, such as {example}.")
    if job.tune.search == "optuna" and find_spec("optuna") is None:
        raise InputError("tune.search is optuna, which is not installed; install this package's [optuna] extra.")
    companions = [{key: _draw(one, np.random.RandomState(seed)) for key, one in space.items()} for seed in range(8)]
    for key, dimension in space.items():
        between = [_draw(dimension, np.random.RandomState(0))] if "uniform" in dimension.kind else []
        for value in [*dimension.values, *between]:
            problems = []
            for others in [{}, *companions]:
                try:
                    build_task(with_params(values, others | {key: value}))
                    break
                except InputError as error:
                    problems.append(error)
            else:
                raise InputError(f"tune.space.{key} can be {value!r}, but then: {problems[0]}")


def _draw(dimension: Dimension, random: np.random.RandomState) -> Any:
    values = dimension.values
    if dimension.kind == "integer":
        return int(random.randint(values[0], values[1] + 1, dtype=np.int64))
    if dimension.kind == "uniform":
        return _short(random.uniform(*values), values)
    if dimension.kind == "log_uniform":
        return _short(math.exp(random.uniform(math.log(values[0]), math.log(values[1]))), values)
    return values[random.randint(len(values))]


def _short(value: float, bounds: list[float]) -> float:
    """Four digits, for people to read and type."""
    return min(max(float(f"{value:.4g}"), bounds[0]), bounds[1])


class Proposer:
    """The first trial is the job as written. Random values follow from the seed and the trial's number alone."""

    def __init__(self, job: Job) -> None:
        self._config, self._seed, space = job.tune, job.seed, job.tune.space
        self._as_written = {key: value_at(job.model_dump(), key) for key in space}
        grids = {key: dimension.values for key, dimension in space.items() if dimension.grid}
        self._grid = [dict(zip(grids, point, strict=True)) for point in product(*grids.values())]
        self._grid = [point for point in self._grid if point != self._as_written]
        least, has_draws = 1 + len(self._grid), len(grids) < len(space)
        self.count = job.tune.trials or (max(least, _USUAL_TRIALS) if has_draws else least)
        if grids and (self.count < least or (self.count > least and not has_draws)):
            problem = f"tune.trials is {self.count}, but the grid and the job as written make {least}"
            raise InputError(f"{problem}; remove it.")

    def propose(self, search: Search) -> dict[str, Any]:
        number = len(search.trials)
        if number == 0:
            return self._as_written
        random = np.random.RandomState([self._seed % 2**32, number])
        if self._config.search == "optuna":
            return self._ask_optuna(search, int(random.randint(2**31)))
        drawn = {key: _draw(dimension, random) for key, dimension in self._config.space.items()}
        return drawn | self._grid[(number - 1) % len(self._grid)]

    def _ask_optuna(self, search: Search, seed: int) -> dict[str, Any]:
        """The study is built from the record each time, so a continued search knows all that the first start did."""
        import optuna
        from optuna import distributions

        def distribution(one: Dimension) -> distributions.BaseDistribution:
            if one.choice:
                return distributions.CategoricalDistribution(range(len(one.choice)))
            if one.integer:
                return distributions.IntDistribution(*one.integer)
            return distributions.FloatDistribution(one.values[0], one.values[1], log=one.kind == "log_uniform")

        space, sign = self._config.space, 1 if search.mode == "max" else -1
        shapes = {key: distribution(one) for key, one in space.items()}
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_BEFORE_OPTUNA, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in (trial for trial in search.trials if trial.state != "running"):
            score = search.score(trial) if trial.state != "failed" else None
            with suppress(ValueError, TypeError):  # the job as written may lie outside the space
                given = trial.params
                params = {key: one.choice.index(given[key]) if one.choice else given[key] for key, one in space.items()}
                value = -math.inf if score is None else sign * score
                study.add_trial(optuna.trial.create_trial(params=params, distributions=shapes, value=value))
        asked = study.ask(shapes).params
        return {
            key: one.choice[asked[key]] if one.choice else asked[key] if one.integer else _short(asked[key], one.values)
            for key, one in space.items()
        }
