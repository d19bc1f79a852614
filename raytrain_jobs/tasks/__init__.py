"""The built-in tasks. Each package has the same file names, and exports `train_loop_per_worker`."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from raytrain_jobs.config.loading import check_job
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError

TASK_NAMES = ("counting", "rendering", "segmentation")


def task_package(name: object) -> ModuleType:
    if name not in TASK_NAMES:
        found = "missing" if name is None else repr(name)
        raise InputError(f"task is {found}; use one of {', '.join(TASK_NAMES)}.")
    return import_module(f"{__name__}.{name}")


def task_type(name: object) -> type[Task]:
    if not isinstance(name, str) or ":" not in name:
        return pkgutil.resolve_name(f"{task_package(name).__name__}.task:{str(name).title()}Task")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"task is {name!r}, which cannot be imported ({error}); check it and PYTHONPATH.") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"task is {name!r}, which is no Task; use one of {', '.join(TASK_NAMES)}.")
    return found


def build_task(values: Mapping[str, Any]) -> Task:
    kind = task_type(values.get("task"))
    return kind(check_job(kind.job_type, values))


def worker_loop(name: str) -> Callable[[dict[str, Any]], None]:
    if name in TASK_NAMES:
        return task_package(name).train_loop_per_worker
    from raytrain_jobs.runtime.ray_worker import train_on_ray_worker

    return partial(train_on_ray_worker, task_type(name))
