"""Finds a job's task: a module of this package that has a `TASK`, or the user's own class."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain_jobs.config.job import DataSection, Job, ModelSection
from raytrain_jobs.config.loading import check_job
from raytrain_jobs.config.own_code import import_own
from raytrain_jobs.config.section import alternatives, flatten
from raytrain_jobs.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from raytrain_jobs.engine.task import TaskParts
    from raytrain_jobs.inference.predictor import Predictor
    from raytrain_jobs.tasks.common.one_class import Task

TASK_NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name != "common")


@dataclass(frozen=True)
class TaskDefinition:
    """A task in three parts. Each is given as `module:Class`, so that the job's schema loads without torch."""

    job_type: type[Job]
    data: str
    training: str
    predictor: str

    def __call__(self, job: Job) -> "TaskParts":
        from raytrain_jobs.engine.task import TaskParts

        data = pkgutil.resolve_name(self.data)(job)
        return TaskParts(job, data, pkgutil.resolve_name(self.training)(job, data))


def find_task(values: Mapping[str, Any]) -> "TaskDefinition | type[Task]":
    """Either has a `job_type`. A built-in task is found without importing torch."""
    name, folders = values.get("task"), flatten(values).get("run.code")
    if isinstance(name, str) and ":" in name:
        found = import_own("task", name, list(map(str, folders)) if isinstance(folders, list) else [])
    elif name in TASK_NAMES:
        found = import_module(f"{__name__}.{name}").TASK
    else:
        given = "missing" if name is None else repr(name)
        raise InputError(f"task is {given}; use one of {', '.join(TASK_NAMES)}, or your own as module:Class.")
    return found if isinstance(found, TaskDefinition) else _checked_class(name, found)


def _checked_class(name: object, found: object) -> "type[Task]":
    from raytrain_jobs.tasks.common.one_class import Task

    if not (isinstance(found, type) and issubclass(found, Task)):
        raise InputError(f"task is {name!r}, which is no Task; derive it from raytrain_jobs.extend.Task.")
    if missing := sorted(found.__abstractmethods__) + ([] if hasattr(found, "headline") else ["headline"]):
        raise InputError(f"task is {name!r}, which lacks {', '.join(missing)}; add them to the class.")
    for section, base in (("data", DataSection), ("model", ModelSection)):
        if not all(issubclass(kind, base) for kind in alternatives(found.job_type.model_fields[section].annotation)):
            raise InputError(f"task is {name!r}, whose job's {section} is no {base.__name__}; derive it from that.")
    return found


def build_task(job: Mapping[str, Any] | Job, base: Path | None = None) -> "TaskParts":
    """Reads no data. A job that is still plain values is checked, and its relative paths start from `base`."""
    kind = find_task(job.model_dump() if isinstance(job, Job) else job)
    job = job if isinstance(job, Job) else check_job(kind.job_type, job, base)
    if isinstance(kind, TaskDefinition):
        return kind(job)
    from raytrain_jobs.tasks.common.one_class import OneClassParts

    return OneClassParts.of(kind(job))


def build_predictor(task: "TaskParts", tensors: "dict[str, Tensor]") -> "Predictor":
    from raytrain_jobs.tasks.common.one_class import OneClassPredictor

    kind = find_task(task.job.model_dump())
    predictor = pkgutil.resolve_name(kind.predictor) if isinstance(kind, TaskDefinition) else OneClassPredictor
    return predictor(task, tensors)


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Trains the job `config`, a plain dict that names its task, on each worker of a TorchTrainer."""
    from raytrain_jobs.runtime.ray_worker import train_in_own_trainer

    train_in_own_trainer(build_task, config)
