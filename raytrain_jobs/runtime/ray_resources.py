"""What to ask Ray for, and whether the cluster can ever give it."""

import logging
from dataclasses import dataclass

import ray
from ray._private.state import state as cluster_state
from ray.train import ScalingConfig

from raytrain_jobs.config.job import RunSection
from raytrain_jobs.engine.hardware import local_cores
from raytrain_jobs.errors import InputError

log = logging.getLogger(__name__)

_MOST_AUTO_CPUS_ON_A_CLUSTER = 8
_UNLIMITED_NODES = 10**6


@dataclass(frozen=True)
class _Nodes:
    count: int
    cpus: int
    gpus: int


def cpus_for_local_ray(settings: RunSection) -> int:
    """A private Ray is told that it has enough, so that a laptop can try more workers than cores."""
    cores = local_cores()
    wanted = settings.worker_range[0] * (1 if settings.cpus == "auto" else settings.cpus)
    if wanted > cores:
        log.warning(
            "run.workers and run.cpus ask for %d cores and this machine has %d; steps will be slower.", wanted, cores
        )
    return max(cores, wanted)


def scaling_config(settings: RunSection, is_private: bool) -> ScalingConfig:
    least, most = settings.worker_range
    cpus, use_gpu, _ = fit_workers(settings, is_private, least, most)
    return ScalingConfig(
        num_workers=least if least == most else (least, most), use_gpu=use_gpu, resources_per_worker={"CPU": cpus}
    )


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
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [_Nodes(1, int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in resources]


def _autoscaler_groups() -> list[_Nodes]:
    config = cluster_state.get_cluster_config()
    return [
        _Nodes(
            _UNLIMITED_NODES if group.max_count < 0 else group.max_count,
            int(group.resources.get("CPU", 0)),
            int(group.resources.get("GPU", 0)),
        )
        for group in (config.node_group_configs if config else ())
        if group.max_count
    ]
