"""The full scan of streamed data, for `init` and `check`. On a cluster, Ray Data reads the files."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from rich.console import Console

from raytrain_jobs.config.job import Job, RunSection
from raytrain_jobs.console.progress import counted
from raytrain_jobs.data.stored_scans import Scans, StoredScans
from raytrain_jobs.engine.task import Streams, TaskData, TaskParts
from raytrain_jobs.tasks import build_task


def reading_all(task: TaskParts, console: Console, earlier: TaskParts | None = None) -> TaskParts:
    """The task as it reads every file. What an `earlier` one of the same data has scanned is not read again."""
    if not isinstance(task.data, Streams) or (scans := task.data.stored_scans) is None:
        return task
    scans.loads_all, data, settings = True, task.data.in_full(), task.job.run
    if earlier and (found := cast(Streams, earlier.data).stored_scans):
        scans.add(found.take_new())
    elif _joins_a_cluster(settings) and (parts := data.scan_parts()):
        _scan_on_cluster(task.job, parts, scans, console)
    return replace(task, data=cast(TaskData, data), training=type(task.training)(task.job, data))


def _joins_a_cluster(settings: RunSection) -> bool:
    """A URL in RAY_ADDRESS is there for `submit`."""
    return bool(settings.address) or "://" not in (os.environ.get("RAY_ADDRESS") or "://")


def _scan_on_cluster(job: Job, parts: list[Any], scans: StoredScans, console: Console) -> None:
    """This machine then finds each file's values known, and reads only the files that have a fault."""
    from raytrain_jobs.runtime.ray_map import map_on_cluster

    values = job.model_dump()

    def start(use_gpu: bool) -> Callable[[Any], Scans]:
        data = cast(Streams, build_task(values).data).in_full()

        def scan(part: Any) -> Scans:
            data.scan_part(part)
            return cast(StoredScans, data.stored_scans).take_new()

        return scan

    # The scan needs no GPU, and none of what else a training worker reserves.
    kept = job.run.model_dump(include={"address", "label_selector", "retries", "timeout", "queue_timeout"})
    settings = type(job.run)(**kept, gpu=False, cpus=1)
    results = map_on_cluster(job.with_values({"run": settings}), start, parts, fills_cluster=True)
    for _, found in zip(counted(range(len(parts)), "Scanning on the cluster", console), results, strict=True):
        scans.add(found)
