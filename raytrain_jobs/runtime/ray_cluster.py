"""Joins a Ray cluster or starts a private one on this machine, fits workers to it, and gives resources back."""

import gc
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services
from ray._private.state import state as cluster_state
from ray._raylet import AuthenticationTokenLoader
from ray.core.generated.gcs_pb2 import PlacementGroupTableData
from ray.train import ScalingConfig
from ray.train.v2._internal.execution.scaling_policy import autoscaling_coordinator_client
from ray.util.placement_group import PlacementGroup

from raytrain_jobs.config.job import Job, RunSection, local_cores
from raytrain_jobs.errors import InputError, TransientError
from raytrain_jobs.runtime.process import GC_THRESHOLDS, environment, on_main_thread

log = logging.getLogger(__name__)

_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # even "disabled" is reported once
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray finds its address with a socket towards 8.8.8.8
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine
}
_MOST_AUTO_CPUS_ON_A_CLUSTER = 8
_UNLIMITED_NODES = 10**6


@contextmanager
def private_settings() -> Iterator[dict[str, str]]:
    """Keeps a Ray that starts inside off the network and out of the home folder.

    Yields the environment for Ray's daemons. Their HOME holds the one file that stops the head from
    asking three clouds' metadata services where it is.
    """
    # With a token given, Ray writes none to ~/.ray.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", secrets.token_hex(32))}
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-jobs-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        stack.enter_context(environment(_LOOPBACK_ONLY | token))
        # Ray read this setting when it was imported, and it remembers the first token that it saw.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _connection(daemon_environment: dict[str, str], **options: Any) -> Iterator[None]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Under `uv run`, Ray would upload the working directory and build a new virtualenv.
        with environment(daemon_environment), patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
            ray.init(**options)
        if on_sigterm is not None and on_main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has set a handler of its own
        yield
    finally:
        ray.shutdown()


@contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    workers = {
        "env_vars": {"HOME": str(Path.home())},  # for credentials and model caches
        "worker_process_setup_hook": lambda: gc.set_threshold(*GC_THRESHOLDS),  # a lambda travels without this package
    }
    # Out of reach of a SIGTERM to our process group, which must leave time to save. Linux ends them when we end.
    spawn = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    # The dashboard stays on: without it Ray cannot free the resources of a run that was aborted.
    options = {"address": "local", "num_cpus": cpus, "runtime_env": workers}
    with private_settings() as daemons, patch.object(services, "ConsolePopen", spawn), _connection(daemons, **options):
        yield


@contextmanager
def existing_ray(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"run.address (or RAY_ADDRESS) is {address!r}; use `submit` for that cluster, or set run.address to local, "
            "or on one of its nodes to auto or the head's host:port."
        )
    with ExitStack() as stack:
        try:
            stack.enter_context(_connection({}, address=address))
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            problem = f"Cannot join the Ray cluster at {address} ({str(error).splitlines()[0]})"
            raise InputError(f"{problem}; check run.address, RAY_ADDRESS and RAY_AUTH_TOKEN.") from error
        yield


@dataclass(frozen=True)
class _Nodes:
    count: int
    cpus: int
    gpus: int

    @classmethod
    def of(cls, count: int, resources: Mapping[str, float]) -> "_Nodes":
        return cls(count, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@contextmanager
def ray_for(job: Job) -> Iterator[bool]:
    """Uses the Ray that this process has joined, or the job's, or a private one. Yields whether it is private."""
    address = job.run.address or os.environ.get("RAY_ADDRESS") or "local"
    if ray.is_initialized():
        yield False
        return
    with local_ray(cpus_for_local_ray(job.run)) if address == "local" else existing_ray(address):
        yield address == "local"


@contextmanager
def ray_errors_explained() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        log.debug("Ray failed.", exc_info=True)
        kind = type(error).__name__
        raise TransientError(f"Ray itself failed ({kind}). The same command continues the run.") from error


def cpus_for_local_ray(settings: RunSection) -> int:
    """A private Ray is told that it has enough, so that a laptop can try more workers than cores."""
    cores = local_cores()
    wanted = settings.worker_range[0] * (1 if settings.cpus == "auto" else settings.cpus)
    if wanted > cores:
        log.warning("run.workers and run.cpus ask for %d cores and this machine has %d; it is slower.", wanted, cores)
    return max(cores, wanted)


def scaling_config(settings: RunSection, is_private: bool) -> ScalingConfig:
    least, most = settings.worker_range
    cpus, use_gpu, _ = fit_workers(settings, is_private, least, most)
    count = least if least == most else (least, most)
    return ScalingConfig(num_workers=count, use_gpu=use_gpu, resources_per_worker={"CPU": cpus})


def fit_workers(settings: RunSection, is_private: bool, least: int, most: int) -> tuple[int, bool, int]:
    """The cores of a worker, whether it has a GPU, and how many such workers the cluster can hold."""
    # An autoscaler's groups include the nodes that it has started.
    views = [_live_nodes(), _autoscaler_groups()]
    use_gpu = any(nodes.gpus for view in views for nodes in view) if settings.gpu == "auto" else settings.gpu

    def room(cpus: int) -> int:
        return max(sum(n.count * min(n.cpus // cpus, n.gpus if use_gpu else n.cpus) for n in view) for view in views)

    cpus = settings.cpus
    if cpus == "auto":
        limit = local_cores() if is_private else _MOST_AUTO_CPUS_ON_A_CLUSTER
        cpus = next((count for count in range(limit, 1, -1) if room(count) >= min(most, room(1))), 1)
    if room(cpus) < least:
        needs, also = (" and a GPU", ", or set run.gpu=false") if use_gpu else ("", "")
        raise InputError(
            f"run.workers is {settings.workers}, each with {cpus} CPU{needs}, but the cluster can hold "
            f"{room(cpus)} such workers at most; lower run.workers or run.cpus{also}."
        )
    return cpus, use_gpu, room(cpus)


def _live_nodes() -> list[_Nodes]:
    return [_Nodes.of(1, node["Resources"]) for node in ray.nodes() if node["Alive"]]


def _autoscaler_groups() -> list[_Nodes]:
    groups = config.node_group_configs if (config := cluster_state.get_cluster_config()) else ()
    return [_Nodes.of(g.max_count if g.max_count > 0 else _UNLIMITED_NODES, g.resources) for g in groups if g.max_count]


def is_dead(actor_id: str) -> bool:
    return cluster_state.actor_table(actor_id).get("State") in ("DEAD", None)


def release_abandoned_groups() -> None:
    """Removes the placement groups of this job's dead controllers, and with them their workers.

    Ray frees a group only once both the actor and the job that made it are dead, and its own cleaner is the first
    thing that an abort stops. It has no public way to tell which actor made a group.
    """
    job = ray.get_runtime_context().get_job_id()
    for row in cluster_state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(row)
        if group.state == PlacementGroupTableData.REMOVED or group.creator_job_id.hex() != job:
            continue
        creator = cluster_state.actor_table(group.creator_actor_id.hex())
        if (creator.get("ActorClassName"), creator.get("State")) == ("TrainController", "DEAD"):
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def withdraw_request(run_id: str) -> None:
    """Else the autoscaler keeps its machines for three more minutes, and an elastic run waits for them."""
    autoscaling_coordinator_client.TrainAutoscalingCoordinatorClient(f"train-{run_id}").cancel_resource_request()
