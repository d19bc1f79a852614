"""Spreads a list of items over a cluster with Ray Data."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import ray.data
import torch

from raytrain_jobs.config.job import Job
from raytrain_jobs.runtime.ray_cluster import ray_errors_explained, ray_for, scaling_config

_ITEMS_A_BLOCK = 16


class _Mapper:
    def __init__(self, start: list[Any], threads: int) -> None:
        torch.set_num_threads(threads)
        self._call = ray.get(start[0])()

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        return {"result": pickle.dumps(self._call(pickle.loads(row["item"])))}


def map_on_cluster(job: Job, start: Callable[[], Callable[[Any], Any]], items: Sequence[Any]) -> Iterator[Any]:
    """Each of `run.workers` workers calls `start` once, for the function to map. Results come in any order."""
    with ray_errors_explained(), ray_for(job) as is_private:
        scaling = scaling_config(job.run, is_private)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        blocks = max(min(len(items), 4 * scaling.num_workers), len(items) // _ITEMS_A_BLOCK)
        cpus = scaling.resources_per_worker["CPU"]
        results = ray.data.from_items([{"item": pickle.dumps(item)} for item in items], override_num_blocks=blocks).map(
            _Mapper,
            fn_constructor_args=([ray.put(start)], cpus),
            compute=ray.data.ActorPoolStrategy(size=scaling.num_workers),
            num_cpus=cpus,
            num_gpus=int(scaling.use_gpu),
        )
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from map(pickle.loads, batch["result"].to_pylist())
