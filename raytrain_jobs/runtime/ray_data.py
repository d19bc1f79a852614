"""Spreads a list of items over a cluster with Ray Data."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import ray.data
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.placement import place
from raytrain_jobs.runtime.ray_cluster import ray_errors_explained, ray_for, require_usable_gpu
from raytrain_jobs.runtime.ray_queue import reserved

log = logging.getLogger(__name__)
_ITEMS_A_BLOCK = 16


class _Mapper:
    def __init__(self, start: list[Any], threads: int, use_gpu: bool) -> None:
        torch.set_num_threads(threads)
        try:
            require_usable_gpu()
            self._call = ray.get(start[0])(use_gpu)
        except InputError as error:  # as a value, or Ray would start this worker again and again
            self._call = lambda item, error=error: error

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        return {"result": pickle.dumps(self._call(pickle.loads(row["item"])))}


def map_on_cluster(job: Job, start: Callable[[bool], Callable[[Any], Any]], items: Sequence[Any]) -> Iterator[Any]:
    """Each of `run.workers` workers calls `start` once, with whether it has a GPU, for the function to map.

    Results come in any order.
    """
    with ray_errors_explained(), ray_for(job.run) as cluster:
        placement = place(job, cluster)
        ray.data.DataContext.get_current().enable_progress_bars = False
        blocks = max(min(len(items), 4 * placement.least), len(items) // _ITEMS_A_BLOCK)
        rows = ray.data.from_items([{"item": pickle.dumps(item)} for item in items], override_num_blocks=blocks)
        with reserved(placement, lambda event: log.warning("%s", event.text)) as group:
            results = rows.map(
                _Mapper,
                fn_constructor_args=([ray.put(start)], placement.cpus, placement.use_gpu),
                compute=ray.data.ActorPoolStrategy(size=placement.least),
                num_cpus=placement.cpus,  # which fills a bundle, so each worker gets its own
                num_gpus=placement.resources.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group),
            )
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
                for result in map(pickle.loads, batch["result"].to_pylist()):
                    if isinstance(result, InputError):
                        raise result
                    yield result
