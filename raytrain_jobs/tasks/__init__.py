"""The built-in tasks. Each package has the same core files, and exports `train_loop_per_worker`."""

import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from raytrain_jobs.config.job import DataSection, ModelSection
from raytrain_jobs.config.loading import check_job
from raytrain_jobs.config.own_code import import_own
from raytrain_jobs.config.section import alternatives, flatten
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError

TASK_NAMES = ("counting", "rendering", "segmentation")


def task_package(name: object) -> ModuleType:
    if name not in TASK_NAMES:
        found = "missing" if name is None else repr(name)
        raise InputError(f"task is {found}; use one of {', '.join(TASK_NAMES)}, or your own as module:Class.")
    return import_module(f"{__name__}.{name}")


def task_type(name: object, folders: object = ()) -> type[Task]:
    if not isinstance(name, str) or ":" not in name:
        return pkgutil.resolve_name(f"{task_package(name).__name__}.task:{str(name).title()}Task")
    found = import_own("task", name, list(map(str, folders)) if isinstance(folders, list) else [])
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"task is {name!r}, which is no Task; derive it from raytrain_jobs.extend.Task.")
    if missing := sorted(found.__abstractmethods__) + ([] if hasattr(found, "headline") else ["headline"]):
        raise InputError(f"task is {name!r}, which lacks {', '.join(missing)}; add them to the class.")
    for section, base in (("data", DataSection), ("model", ModelSection)):
        if not all(issubclass(kind, base) for kind in alternatives(found.job_type.model_fields[section].annotation)):
            raise InputError(
                f"task is {name!r}, whose job has a {section} of another kind; derive it from {base.__name__}."
            )
    return found


def task_type_of(values: Mapping[str, Any]) -> type[Task]:
    return task_type(values.get("task"), flatten(values).get("run.code"))


def build_task(values: Mapping[str, Any]) -> Task:
    kind = task_type_of(values)
    return kind(check_job(kind.job_type, values))


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Trains the job `config`, a plain dict that names its task, on each worker of a TorchTrainer."""
    from raytrain_jobs.runtime.ray_worker import train_on_ray_worker

    train_on_ray_worker(task_type_of(config), config)


def worker_loop(name: str) -> Callable[[dict[str, Any]], None]:
    return task_package(name).train_loop_per_worker if name in TASK_NAMES else train_loop_per_worker
