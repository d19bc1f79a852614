"""Spreads a list of items over a cluster. It uses plain actors, since Ray Data drops placement groups in Ray 2.64."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import ray
import torch
from ray.util import ActorPool
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.runtime.faults import describe
from raytrain_jobs.runtime.placement import place
from raytrain_jobs.runtime.ray_cluster import ray_errors_explained, ray_for, require_usable_gpu
from raytrain_jobs.runtime.ray_queue import reserved

log = logging.getLogger(__name__)


class _Mapper:
    def __init__(self, start: Callable[[bool], Callable[[Any], Any]], threads: int, use_gpu: bool) -> None:
        torch.set_num_threads(threads)
        self._start, self._use_gpu = start, use_gpu
        self._call: Callable[[Any], Any] | None = None

    def map(self, item: Any) -> Any:
        try:
            if self._call is None:
                require_usable_gpu()
                self._call = self._start(self._use_gpu)
            return self._call(item)
        except InputError as error:  # as a value, so that its message arrives as it is
            return error
        except Exception as error:
            return RunError(describe(error))


def map_on_cluster(job: Job, start: Callable[[bool], Callable[[Any], Any]], items: Sequence[Any]) -> Iterator[Any]:
    """Each of `run.workers` workers calls `start` once, with whether it has a GPU, for the function to map.

    Results come in any order. A lost worker is started again, and repeats its call.
    """
    with ray_errors_explained(), ray_for(job.run) as cluster, ExitStack() as stack:
        placement, shared = place(job, cluster), ray.put(start)
        group = stack.enter_context(reserved(placement, lambda event: log.warning("%s", event.text)))
        mapper = ray.remote(_Mapper).options(
            num_cpus=placement.cpus,  # which fills a bundle, so each worker gets its own
            num_gpus=placement.resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
            max_restarts=job.run.retries,
            max_task_retries=job.run.retries,
        )
        workers = [mapper.remote(shared, placement.cpus, placement.use_gpu) for _ in range(placement.least)]
        for worker in workers:
            stack.callback(ray.kill, worker)
        for result in ActorPool(workers).map_unordered(lambda worker, item: worker.map.remote(item), items):
            if isinstance(result, Exception):
                raise result
            yield result
