"""The built-in tasks. Each package has the same file names, and exports `train_loop_per_worker`."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from raytrain_jobs.config.loading import check_job
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError

TASK_NAMES = ("segmentation",)


def task_package(name: object) -> ModuleType:
    if name not in TASK_NAMES:
        found = "missing" if name is None else repr(name)
        raise InputError(f"task is {found}; use one of {', '.join(TASK_NAMES)}.")
    return import_module(f"{__name__}.{name}")


def task_type(name: object) -> type[Task]:
    return getattr(import_module(f"{task_package(name).__name__}.task"), f"{str(name).title()}Task")


def build_task(values: Mapping[str, Any]) -> Task:
    kind = task_type(values.get("task"))
    return kind(check_job(kind.job_type, values))
