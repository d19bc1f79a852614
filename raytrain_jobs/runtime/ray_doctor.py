"""What `doctor` does on Ray: its checks on each node, and a timed all-reduce between real workers."""

import logging
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import ray
import torch
import torch.distributed as dist
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raytrain_jobs.config.job import Job
from raytrain_jobs.runtime.machine_checks import Check, check_machine
from raytrain_jobs.runtime.placement import Node, Placement
from raytrain_jobs.runtime.ray_probe import problem_here
from raytrain_jobs.runtime.ray_queue import reserved
from raytrain_jobs.runtime.requirements import Needs
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.scratch import scratch_folder

log = logging.getLogger(__name__)
T = TypeVar("T")
_NODE_SECONDS = 180
_RENDEZVOUS_SECONDS = 60
_MESSAGE_MIB = 32
_SLOW_MIB_A_SECOND = 50  # less than gigabit Ethernet gives
_SEES_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
_NETWORK_FIX = (
    "open all TCP ports between the nodes, and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on them to the "
    "interface that joins them; NCCL_DEBUG=INFO tells more"
)


def check_nodes(
    job: Job, needs: Needs | None, placement: Placement, marker: str | None, data: str | None
) -> list[Check]:
    """This node, and each that could hold a worker. `marker` is a file that has been written into `run.storage`."""
    here, storage, calls = ray.get_runtime_context().get_node_id(), RunFolder.at(job.run.storage), {}

    def on_node(name: str, expects_gpus: bool) -> list[Check]:
        checks = check_machine(job, needs, name, is_shared=True, expects_gpus=expects_gpus)
        if marker and (problem := problem_here(storage, marker, data, storage)):
            found, _, fix = problem.removesuffix(".").rpartition("; ")
            return [*checks, Check("storage", "failure", found, fix, name)]
        return checks

    remote = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=_SEES_ALL_GPUS)(on_node)
    for node in (node for node in ray.nodes() if node["Alive"]):
        if node["NodeID"] == here or placement.room_on(Node(node["Resources"], node["Labels"])):
            name = f"{node['NodeManagerAddress']} ({node['NodeID'][:6]})"
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            calls[name] = remote.options(scheduling_strategy=strategy).remote(name, bool(node["Resources"].get("GPU")))
    deadline, checks = time.monotonic() + _NODE_SECONDS, []
    for name, call in calls.items():
        try:
            checks += ray.get(call, timeout=max(1, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            fix = "install this package on it, or use --address, which sends it; else see that node's log"
            checks.append(Check("versions", "failure", f"it cannot run the checks: {_cause(error)}", fix, name))
    return checks


def _cause(error: Exception) -> str:
    return str(getattr(error, "cause", error)).strip().splitlines()[0][:300]


class _Rank:
    def __init__(self, cpus: int, use_gpu: bool) -> None:
        torch.set_num_threads(cpus)
        self._device = torch.device("cuda", 0) if use_gpu else torch.device("cpu")

    def call(self, function: Callable[[torch.device], T]) -> T:
        return function(self._device)

    def free_address(self) -> str:
        with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as server:
            return f"tcp://{host}:{server.getsockname()[1]}"

    def all_reduce(self, backend: str, rendezvous: str, rank: int, size: int) -> tuple[float, bool]:
        """Its median seconds, and whether each sum was right."""
        dist.init_process_group(backend, rendezvous, timedelta(seconds=_RENDEZVOUS_SECONDS), size, rank)
        times, is_right = [], True
        for _ in range(6):
            values = torch.full((_MESSAGE_MIB * 2**18,), rank + 1.0, device=self._device)
            started = time.perf_counter()
            dist.all_reduce(values)
            values[-1].item()  # waits for a GPU
            times.append(time.perf_counter() - started)
            is_right &= bool((values == size * (size + 1) / 2).all())
        dist.destroy_process_group()
        return statistics.median(times[1:]), is_right  # the first also connects


class Workers:
    """Placed as the job's would be."""

    def __init__(self, placement: Placement, ranks: list[ActorHandle]) -> None:
        self._placement, self._ranks = placement, ranks

    def on_first(self, function: Callable[[torch.device], T]) -> T:
        return ray.get(self._ranks[0].call.remote(function))

    def check_all_reduce(self) -> Check:
        backend, size = self._placement.backend, len(self._ranks)
        if size == 1:
            return Check("all-reduce", "ok", "one worker needs none")
        between = f"between {size} workers over {backend}"
        with scratch_folder() as folder:
            try:
                is_loopback = ray.util.get_node_ip_address() in ("127.0.0.1", "::1")  # as in training
                rendezvous = (
                    Path(folder, "store").as_uri() if is_loopback else ray.get(self._ranks[0].free_address.remote())
                )
                calls = [one.all_reduce.remote(backend, rendezvous, rank, size) for rank, one in enumerate(self._ranks)]
                times, sums = zip(*ray.get(calls, timeout=_NODE_SECONDS), strict=True)
            except ray.exceptions.RayError as error:
                return Check("all-reduce", "failure", f"it fails {between}: {_cause(error)}", _NETWORK_FIX)
        if not all(sums):
            fix = "set NCCL_P2P_DISABLE=1 on the nodes; if that mends it, turn PCI ACS and the IOMMU off"
            return Check("all-reduce", "failure", f"it gives wrong sums {between}", fix)
        speed = _MESSAGE_MIB / max(times)
        found = f"{_MESSAGE_MIB} MiB {between} takes {1000 * max(times):.0f} ms, or {speed:,.0f} MiB/s"
        if speed < _SLOW_MIB_A_SECOND:
            fix = "keep the workers on one node (run.placement_strategy=STRICT_PACK), or raise train.batch_size"
            return Check("all-reduce", "warning", found, fix)
        return Check("all-reduce", "ok", found)


@contextmanager
def workers_for(placement: Placement) -> Iterator[Workers]:
    with reserved(placement, lambda event: log.warning("%s", event.text)) as group:
        kind = ray.remote(num_cpus=placement.cpus, num_gpus=placement.resources.get("GPU", 0))(_Rank)
        places = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(placement.least))
        ranks = [kind.options(scheduling_strategy=at).remote(placement.cpus, placement.use_gpu) for at in places]
        yield Workers(placement, ranks)
