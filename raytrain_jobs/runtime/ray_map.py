"""Spreads a list of items over a cluster, with Ray Data."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import ray
import ray.data
import torch
from ray import cloudpickle
from ray.actor import ActorHandle

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError, RunError, TransientError
from raytrain_jobs.runtime.faults import describe
from raytrain_jobs.runtime.placement import Placement, place
from raytrain_jobs.runtime.ray_cluster import ray_errors_explained, ray_for, require_usable_gpu
from raytrain_jobs.runtime.ray_mailbox import start_counter
from raytrain_jobs.runtime.ray_queue import reserved

log = logging.getLogger(__name__)

Start = Callable[[bool], Callable[[Any], Any]]


class _Mapper:
    def __init__(self, start: ray.ObjectRef, starts: ActorHandle, placement: Placement, workers: int) -> None:
        torch.set_num_threads(placement.cpus)
        self._start, self._placement = start, placement
        # Ray Data restarts a lost worker without end, even if it is its item that kills it.
        self._is_one_too_many = ray.get(starts.add.remote()) > workers * (1 + placement.settings.retries)
        self._call: Callable[[Any], Any] | None = None

    def __call__(self, batch: Any) -> Any:
        results = [cloudpickle.dumps(self._map(pickle.loads(item))) for item in batch["item"].to_pylist()]
        return batch.set_column(0, "result", [results])

    def _map(self, item: Any) -> Any:
        if self._is_one_too_many:
            problem = f"Workers were lost, and run.retries ({self._placement.settings.retries}) are used up"
            return TransientError(f"{problem}. If a machine ran out of memory, use fewer workers.")
        try:
            if self._call is None:
                require_usable_gpu()
                self._call = ray.get(self._start)(self._placement.use_gpu)
            return self._call(item)
        except InputError as error:  # as a value, so that its message arrives as it is
            return error
        except Exception as error:
            return RunError(describe(error))


def map_on_cluster(job: Job, start: Start, items: Sequence[Any], fills_cluster: bool = False) -> Iterator[Any]:
    """Each of `run.workers` workers calls `start` once, with whether it has a GPU, for the function to map.

    Results come in any order. A lost worker is started again, and repeats its call. With `fills_cluster`, there are as
    many workers as fit.
    """
    with ray_errors_explained(), ray_for(job.run) as cluster, ExitStack() as stack:
        placement = place(job, cluster)
        most = min(len(items), placement.largest_group(cluster.live)) if fills_cluster else 0
        workers, options, starts = max(placement.least, most), _options(placement), start_counter()
        stack.callback(ray.kill, starts)
        stack.callback((logger := logging.getLogger("ray.data")).setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        rows = ray.data.from_items([{"item": cloudpickle.dumps(one)} for one in items], override_num_blocks=len(items))
        rows.context.enable_progress_bars = False
        results = rows.map_batches(
            _Mapper,
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
            fn_constructor_args=(ray.put(start), starts, placement, workers),
            **options,
        )
        for row in results.iter_rows():
            if isinstance(result := pickle.loads(row["result"]), Exception):
                raise result
            yield result


def _options(placement: Placement) -> dict[str, Any]:
    """It waits until the cluster has room, which Ray Data would do in silence and for ever.

    Ray Data takes no placement group. It spreads its workers, so a strict strategy keeps them to the group's nodes.
    """
    settings, resources = placement.settings, placement.resources
    with reserved(placement, lambda event: log.warning("%s", event.text)) as group:
        nodes = sorted(set(ray.util.placement_group_table(group)["bundles_to_node_id"].values()))
    pinned = {"ray.io/node-id": f"in({','.join(nodes)})"} if settings.placement_strategy.startswith("STRICT") else {}
    options = {
        "num_cpus": placement.cpus,
        "num_gpus": resources.get("GPU"),
        "memory": resources.get("memory"),
        "resources": settings.resources,
        "accelerator_type": settings.accelerator_type,
        "label_selector": settings.label_selector | pinned,
    }
    return {name: value for name, value in options.items() if value}
