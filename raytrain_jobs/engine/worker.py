"""All that the loop sees of a runtime."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_jobs.engine.events import Event

T = TypeVar("T")


class Worker(ABC):
    rank: int = 0
    world_size: int = 1
    device: torch.device
    cpus: int
    manages_checkpoints: bool = True
    """False where Ray picks the checkpoints to keep by their scores, so each validation needs one."""
    activity: tuple[int, str | None] = (0, "starting")
    """A count of marks, and what the worker is doing; None while it waits for the others."""

    @abstractmethod
    def emit(self, event: Event) -> None: ...

    @abstractmethod
    def report(self, metrics: dict[str, float], checkpoint_name: str, files: Path | None) -> None:
        """Called by all workers together; rank 0 has the files. Returns once they are stored."""

    @abstractmethod
    def should_stop(self) -> bool: ...

    def is_preempted(self) -> bool:
        """Called by all workers together: whether one of their machines has just been given notice."""
        return False

    def mark(self, doing: str | None) -> None:
        self.activity = (self.activity[0] + 1, doing)

    def wrap(self, module: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return module
        self.mark(None)
        # Finding unused parameters also keeps the buckets fixed, so a resumed run adds in the same order.
        return DistributedDataParallel(
            module, forward_sync_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        if self.world_size == 1:
            return [value]
        self.mark(None)
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def from_rank_zero(self, value: T) -> T:
        if self.world_size == 1:
            return value
        self.mark(None)
        values = [value]
        dist.broadcast_object_list(values, src=0)
        return values[0]
