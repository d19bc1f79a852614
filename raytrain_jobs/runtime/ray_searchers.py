"""One of Tune's searchers, driven through the public methods of `Searcher`. It needs no running Ray."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import Searcher

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.own_code import import_own
from raytrain_jobs.config.search import Dimension
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.storage.records import Search

_RANDOM_BEFORE_OPTUNA = 5


def validation_result(metric: str, number: int, step: int, score: float) -> dict[str, Any]:
    """What searchers and schedulers are shown of a validation. `number` counts from 1."""
    return {metric: score, "training_iteration": number, "step": step}


class TuneSearcher:
    def __init__(self, job: Job, search: Search, seed: int) -> None:
        self._space, self._metric = job.tune.space, search.metric
        self._ids: dict[str, str] = {}
        problem = f"tune.search is {job.tune.search}, which cannot be set up"
        with explained(Exception, problem, "check tune.search_options, tune.space and the searcher's own packages"):
            self._searcher = _build(job, seed)
            if not isinstance(self._searcher, Searcher):
                raise TypeError("it is no ray.tune.search.Searcher")
            own = self._searcher.metric, self._searcher.mode
            if own[0] not in (None, search.metric) or own[1] not in (None, search.mode):
                raise ValueError(f"it looks for the {own[1]} of {own[0]}, and the search for that of tune.metric")
            domains = {key: _domain(dimension) for key, dimension in self._space.items()}
            self._searcher.set_search_properties(search.metric, search.mode, domains)

    def ask(self, name: str) -> dict[str, Any] | None:
        asked = self._searcher.suggest(trial_id := uuid.uuid4().hex[:8])
        if not isinstance(asked, Mapping):
            return None
        if unknown := sorted(asked.keys() - self._space.keys()):
            raise InputError(f"The searcher of tune.search proposes {', '.join(unknown)}; add it to tune.space.")
        self._ids[name] = trial_id
        return {key: _decoded(self._space[key], value) for key, value in asked.items()}

    def has_asked(self, name: str) -> bool:
        return name in self._ids

    def answer(self, name: str, curve: Sequence[tuple[int, float]], value: float | None) -> None:
        trial_id = self._ids.pop(name)
        results = [validation_result(self._metric, number, *point) for number, point in enumerate(curve, start=1)]
        for result in results:
            self._searcher.on_trial_result(trial_id, result)
        last = None if value is None else (results[-1] if results else {}) | {self._metric: value}
        self._searcher.on_trial_complete(trial_id, last, error=last is None)

    def add(self, params: Mapping[str, Any], value: float) -> bool:
        """A result that it has not asked for. Returns whether it takes such."""
        try:
            with suppress(ValueError):  # the job as written may lie outside the space
                point = {key: _encoded(dimension, params[key]) for key, dimension in self._space.items()}
                self._searcher.add_evaluated_point(point, value)
        except NotImplementedError:
            return False
        return True


def _build(job: Job, seed: int) -> Any:
    if job.tune.search != "optuna":
        return import_own("tune.search", job.tune.search, job.run.code)(**job.tune.search_options)
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return OptunaSearch(sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_BEFORE_OPTUNA, seed=seed))


def check_searcher(job: Job, search: Search) -> None:
    if job.tune.search == "optuna" and find_spec("optuna") is None:
        raise InputError("tune.search is optuna, which is not installed; install this package's [optuna] extra.")
    TuneSearcher(job, search, 0)


def _is_by_index(dimension: Dimension) -> bool:
    """Searchers take only plain choices."""
    return any(isinstance(choice, dict | list) for choice in dimension.choice or ())


def _domain(dimension: Dimension) -> Any:
    values = dimension.values
    if dimension.choice:
        return tune.choice(list(range(len(values))) if _is_by_index(dimension) else values)
    if dimension.integer:
        return tune.randint(values[0], values[1] + 1)
    return (tune.uniform if dimension.uniform else tune.loguniform)(*values)


def _decoded(dimension: Dimension, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return dimension.values[int(value)] if _is_by_index(dimension) else value


def _encoded(dimension: Dimension, value: Any) -> Any:
    if dimension.choice:
        index = dimension.choice.index(value)
        return index if _is_by_index(dimension) else value
    if type(value) not in (int, float) or not dimension.values[0] <= value <= dimension.values[1]:
        raise ValueError("outside the space")
    return value
