"""A search space: it is checked against the job's schema, drawn from, and applied to the job."""

import copy
import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import KeysNotApplying, set_value
from raytrain_jobs.config.search import Dimension
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks import build_task

Params = dict[str, Any]
"""Values by dotted key."""
MOST_DRAWS = 30
"""To find values that make a valid job together."""


def with_params(values: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    changed = copy.deepcopy(dict(values))
    changed.pop("tune", None)
    for key in sorted(params, key=lambda key: key.count(".")):  # a whole section goes before its keys
        set_value(changed, key, copy.deepcopy(params[key]))
    return changed


def applied(values: Mapping[str, Any], params: Mapping[str, Any]) -> tuple[dict[str, Any], Params]:
    """A valid job, and the params that apply in it. Keys that the params have left without effect are dropped."""
    changed, kept = with_params(values, params), dict(params)
    while True:
        try:
            build_task(changed)
            return changed, kept
        except KeysNotApplying as error:
            for key in error.keys:
                is_in_choice = key not in params and any(key.startswith(f"{section}.") for section in params)
                if is_in_choice or not has_key(changed, key):
                    raise
                section, _, leaf = key.rpartition(".")
                del value_at(changed, section)[leaf]
                kept.pop(key, None)


def value_at(values: Any, key: str) -> Any:
    return reduce(lambda at, part: at.get(part) if isinstance(at, dict) else None, filter(None, key.split(".")), values)


def has_key(values: Mapping[str, Any], key: str) -> bool:
    section, _, leaf = key.rpartition(".")
    return isinstance(found := value_at(values, section), dict) and leaf in found


def check_space(job: Job, values: Mapping[str, Any]) -> None:
    """Each bound and choice must apply in a valid job: by itself, or with some values of the other keys."""
    space = job.tune.space
    if not space:
        example = "tune: {space: {optimizer.lr: {log_uniform: [1e-4, 1e-2]}}}"
        raise InputError(f"tune.space is missing; add one, such as {example}.")
    choices = [{key: value} for key, one in space.items() for value in one.choice or one.grid or ()]
    companions = [{}, *choices, *(draw_all(space, np.random.RandomState(seed)) for seed in range(MOST_DRAWS))]
    for key, dimension in space.items():
        between = [draw(dimension, np.random.RandomState(0))] if "uniform" in dimension.kind else []
        for value in [*dimension.values, *between]:
            if not any(_applies(values, others | {key: value}, key) for others in companions):
                try:
                    build_task(with_params(values, {key: value}))
                except InputError as error:
                    raise InputError(f"tune.space.{key} can be {value!r}, but then: {error}") from None


def _applies(values: Mapping[str, Any], params: Params, key: str) -> bool:
    try:
        return key in applied(values, params)[1]
    except InputError:
        return False


def draw_all(space: Mapping[str, Dimension], random: np.random.RandomState) -> Params:
    return {key: draw(dimension, random) for key, dimension in space.items()}


def draw(dimension: Dimension, random: np.random.RandomState) -> Any:
    values = dimension.values
    if dimension.kind == "integer":
        return int(random.randint(values[0], values[1] + 1, dtype=np.int64))
    if dimension.kind == "uniform":
        return short(random.uniform(*values), values)
    if dimension.kind == "log_uniform":
        return short(math.exp(random.uniform(math.log(values[0]), math.log(values[1]))), values)
    return values[random.randint(len(values))]


def short(value: float, bounds: list[float]) -> float:
    """Four digits, for people to read and type."""
    return min(max(float(f"{value:.4g}"), bounds[0]), bounds[1])
