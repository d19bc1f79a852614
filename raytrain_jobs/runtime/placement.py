"""Fits a job's workers to a cluster's nodes: how many, and with what resources. It needs no Ray."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from raytrain_jobs.config.job import Job, RunSection, local_cores
from raytrain_jobs.errors import InputError, name_some

log = logging.getLogger(__name__)

_ACCELERATOR = "accelerator_type:"  # Ray gives each node one such resource, and a worker a thousandth of it
_MOST_AUTO_CPUS_ON_A_CLUSTER = 8


@dataclass(frozen=True)
class Node:
    resources: Mapping[str, float]
    labels: Mapping[str, str] | None = None
    """None for a node that an autoscaler has yet to start, which may have any."""
    count: int = 1

    def matches(self, selector: Mapping[str, str]) -> bool:
        labels = self.labels
        return labels is None or all(_selects(wanted, labels.get(name)) for name, wanted in selector.items())

    def room_for(self, bundle: Mapping[str, float]) -> int:
        return min(_times(name, amount, self.resources.get(name, 0)) for name, amount in bundle.items())


def _selects(wanted: str, value: str | None) -> bool:
    choices = wanted.lstrip("!").removeprefix("in(").removesuffix(")").replace(" ", "").split(",")
    return (value in choices) != wanted.startswith("!")


def _times(name: str, amount: float, total: float) -> int:
    if name == "GPU":  # a share cannot span two
        return int(total) * math.floor(1 / amount + 1e-6)
    return math.floor(total / amount + 1e-6)


@dataclass(frozen=True)
class Cluster:
    live: Sequence[Node]
    planned: Sequence[Node] | None = ()
    """All that its autoscaler may have, with the nodes that it has started. None if that cannot be told."""
    is_private: bool = False


@dataclass(frozen=True)
class Placement:
    settings: RunSection
    use_gpu: bool
    cpus: int = 1
    least: int = 1
    most: int = 1

    @property
    def resources(self) -> dict[str, float]:
        """Of one worker, as ScalingConfig takes them."""
        settings = self.settings
        own = {"CPU": self.cpus, "GPU": settings.gpu_share * self.use_gpu, "memory": (settings.memory_mb or 0) * 2**20}
        return {name: amount for name, amount in own.items() if amount} | settings.resources

    @property
    def bundle(self) -> dict[str, float]:
        """Of one worker, as a placement group takes them."""
        kind = self.settings.accelerator_type
        return self.resources | ({_ACCELERATOR + kind: 0.001} if kind else {})

    @property
    def backend(self) -> str:
        """For torch's collectives. NCCL refuses two ranks on one GPU."""
        may_share = self.settings.gpu_share < 1 and self.most > 1
        return "nccl" if self.use_gpu and not may_share else "gloo"

    @property
    def needs(self) -> str:
        """Of one worker, in words."""
        settings, parts = self.settings, [f"{self.cpus} CPU"]
        if self.use_gpu:
            share = "a GPU" if settings.gpu_share == 1 else f"{settings.gpu_share:g} of a GPU"
            parts.append(share + (f" ({settings.accelerator_type})" if settings.accelerator_type else ""))
        parts += [f"{settings.memory_mb} MiB of memory"] if settings.memory_mb else []
        parts += [f"{amount:g} {name}" for name, amount in settings.resources.items()]
        labels = ", ".join(f"{name}={value}" for name, value in settings.label_selector.items())
        strictly = {"STRICT_PACK": ", all on one node", "STRICT_SPREAD": ", one to a node"}
        where = (f", on nodes labelled {labels}" if labels else "") + strictly.get(settings.placement_strategy, "")
        return " and ".join(parts) + where

    def __str__(self) -> str:
        return f"a worker with {self.needs}" if self.least == 1 else f"{self.least} workers, each with {self.needs}"

    def room_on(self, node: Node) -> int:
        return node.room_for(self.bundle) if node.matches(self.settings.label_selector) else 0

    def largest_group(self, nodes: Sequence[Node]) -> int:
        """The most workers that one run can have."""
        rooms = [(node.count, self.room_on(node)) for node in nodes]
        if self.settings.placement_strategy == "STRICT_PACK":
            return max((room for _, room in rooms), default=0)
        is_spread = self.settings.placement_strategy == "STRICT_SPREAD"
        return sum(count * (min(room, 1) if is_spread else room) for count, room in rooms)

    def groups(self, cluster: Cluster) -> int:
        """How many runs of `least` workers, such as trials, fit at once."""

        def on(nodes: Sequence[Node]) -> int:
            if self.settings.placement_strategy == "STRICT_PACK":
                return sum(node.count * (self.room_on(node) // self.least) for node in nodes)
            return sum(node.count * self.room_on(node) for node in nodes) // self.least

        return max(on(cluster.live), on(cluster.planned or ()))


def place(job: Job, cluster: Cluster, runs_at_once: int = 1) -> Placement:
    """Settles each `auto` under `run`, and refuses what the cluster can never give."""
    settings, views = job.run, (cluster.live, cluster.planned or ())
    on_gpus = Placement(settings, use_gpu=True, cpus=1 if settings.cpus == "auto" else settings.cpus)
    # The labels of nodes yet to start are not known, so where live nodes have them, those tell what the pool is.
    is_live_pool = settings.label_selector and any(node.matches(settings.label_selector) for node in cluster.live)
    has_gpus = any(replace(on_gpus, cpus=1).largest_group(view) for view in (views[:1] if is_live_pool else views))
    use_gpu = has_gpus or bool(settings.accelerator_type) if settings.gpu == "auto" else settings.gpu
    placement = replace(on_gpus, use_gpu=use_gpu)
    least, most = _worker_range(job, placement, cluster)
    placement = replace(placement, least=least, most=most)

    def room(cpus: int) -> tuple[int, int]:
        sized = replace(placement, cpus=cpus)
        return min(most, max(map(sized.largest_group, views))), min(runs_at_once, sized.groups(cluster))

    if settings.cpus == "auto" and room(1)[0] >= least:
        limit = local_cores() if cluster.is_private else _MOST_AUTO_CPUS_ON_A_CLUSTER
        placement = replace(placement, cpus=next(cpus for cpus in range(limit, 0, -1) if room(cpus) == room(1)))
    if (held := room(placement.cpus)[0]) < least and cluster.planned is not None:
        raise _refusal(placement, held, [node for view in views for node in view])
    return placement


def _worker_range(job: Job, placement: Placement, cluster: Cluster) -> tuple[int, int]:
    settings, room = job.run, placement.largest_group(cluster.live)
    least, most = settings.worker_range
    has_few_gpus = cluster.is_private and settings.gpu == "auto" and placement.use_gpu and 0 < room < least
    if settings.workers != "auto" and not has_few_gpus:
        return least, most
    count = max(1, min(room, job.micro_batches))
    while job.synchronises_norm() and job.micro_batches % count:
        count -= 1
    if placement.use_gpu and count < room and not has_few_gpus:
        log.warning(
            "There is room for %d workers on GPUs, but a step has %d micro-batches, so the run uses %d. "
            "A smaller train.micro_batch_size or a larger train.batch_size uses more.",
            *(room, job.micro_batches, count),
        )
    if has_few_gpus:
        log.warning(
            "run.workers is %s, but this machine's GPUs hold %d, so the run uses %d. "
            "run.gpu_share puts several workers on one GPU, and run.gpu=false uses the cores.",
            *(settings.workers, room, count),
        )
    return count, count


def _refusal(placement: Placement, held: int, nodes: Sequence[Node]) -> InputError:
    settings = placement.settings
    offered = sorted({name for node in nodes for name in node.resources})
    if (kind := settings.accelerator_type) and _ACCELERATOR + kind not in offered:
        kinds = [name.removeprefix(_ACCELERATOR) for name in offered if name.startswith(_ACCELERATOR)]
        fix = f"use {' or '.join(kinds)}, or " * bool(kinds) + "set run.accelerator_type=none"
        return InputError(f"run.accelerator_type is {kind}, which no node has; {fix}.")
    if placement.use_gpu and not any(node.resources.get("GPU") for node in nodes):
        return InputError("run.gpu is true, but no node has a GPU; set run.gpu=auto, or see `raytrain-jobs doctor`.")
    for name in settings.resources.keys() - set(offered):
        return InputError(f"run.resources has {name}, which no node has; correct it, or set 'run.resources={{}}'.")
    for name, wanted in settings.label_selector.items():
        if not any(node.matches({name: wanted}) for node in nodes):
            values = sorted({node.labels[name] for node in nodes if node.labels and name in node.labels})
            found = f"the nodes have {name_some(values)}" if values else "no node has that label"
            fix = "correct it, or set 'run.label_selector={}'"
            return InputError(f"run.label_selector.{name} is {wanted}, but {found}; {fix}.")
    keys = [f"run.{key}" for key in ("workers", "cpus", "memory_mb", "resources") if getattr(settings, key)]
    fixes = [f"lower {' or '.join(keys)}"]
    if settings.placement_strategy.startswith("STRICT"):
        fixes.append(f"set run.placement_strategy={settings.placement_strategy.removeprefix('STRICT_')}")
    if placement.use_gpu and not settings.accelerator_type and settings.gpu_share == 1:
        fixes.append("set run.gpu=false")
    return InputError(
        f"run.workers is {settings.workers}, each with {placement.needs}, but the cluster can hold "
        f"{held} such workers at most; {', or '.join(fixes)}."
    )
