"""Gradient sync: the two ways in which a step's micro-batch gradients become their mean on every worker."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_jobs.engine.sampling import share
from raytrain_jobs.engine.worker import Worker


class GradientSync(ABC):
    """For each micro-batch: run `module` and backward inside `micro_batch`, then `add`. Then `finish`.

    A parameter that a micro-batch did not use counts as zero.
    """

    module: nn.Module
    loss_weight: float

    def __init__(self, parameters: list[nn.Parameter], worker: Worker) -> None:
        self._parameters, self._worker = parameters, worker
        self._rows: list[Tensor] = []

    def micro_batch(self, is_last: bool) -> AbstractContextManager:
        return nullcontext()

    @abstractmethod
    def add(self, values: Tensor) -> None:
        """Takes a vector of the micro-batch's own, to be summed along with the gradients."""

    @abstractmethod
    def finish(self) -> Tensor:
        """Leaves the mean gradient in the parameters, and returns the sum of the vectors."""

    def _gradients(self) -> list[Tensor]:
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]


class DdpSync(GradientSync):
    """DDP, once a step, during the last backward pass. Worker counts agree up to rounding."""

    def __init__(self, module: nn.Module, parameters: list[nn.Parameter], worker: Worker, micro_batches: int):
        super().__init__(parameters, worker)
        self.module = worker.wrap(module)
        self.loss_weight = worker.world_size / micro_batches  # DDP divides by the worker count

    def micro_batch(self, is_last: bool) -> AbstractContextManager:
        if isinstance(self.module, DistributedDataParallel) and not is_last:
            return self.module.no_sync()
        return nullcontext()

    def add(self, values: Tensor) -> None:
        self._rows.append(values)

    def finish(self) -> Tensor:
        for parameter, gradient in zip(self._parameters, self._gradients(), strict=True):
            parameter.grad = gradient
        total, self._rows = torch.stack(self._rows).sum(0), []
        if self._worker.world_size > 1:
            dist.all_reduce(total)
        return total


class OrderedSync(GradientSync):
    """Adds in micro-batch order, so that the bits do not depend on who ran which micro-batch.

    Each worker owns a slice of the flat gradient: all-to-all, add in order, broadcast.
    """

    def __init__(self, module: nn.Module, parameters: list[nn.Parameter], worker: Worker, micro_batches: int):
        super().__init__(parameters, worker)
        self.module = module
        self.loss_weight = 1 / micro_batches
        self._size = sum(parameter.numel() for parameter in parameters)
        workers = worker.world_size
        # Rank 0's micro-batches come first, so it can add as it goes, and sends one row.
        self._row_counts = [1] + [len(share(micro_batches, rank, workers)) for rank in range(1, workers)]
        self._added = self._value_count = 0
        self._buffers: dict[object, Tensor] = {}

    def _buffer(self, name: object, length: int) -> Tensor:
        """Kept between steps, since fresh memory of this size costs as much as the additions."""
        if name not in self._buffers:
            self._buffers[name] = self._parameters[0].new_zeros(length)
        return self._buffers[name]

    def _views(self, row: Tensor) -> list[Tensor]:
        """The row's part for each parameter, in that parameter's memory layout."""
        parts = row[: self._size].split([parameter.numel() for parameter in self._parameters])
        return [part.as_strided(p.shape, p.stride()) for part, p in zip(parts, self._parameters, strict=True)]

    def add(self, values: Tensor) -> None:
        self._value_count, adds = len(values), self._worker.rank == 0 and self._added > 0
        length = self._size + len(values)
        length += -length % self._worker.world_size
        if not adds:
            self._rows.append(self._buffer(self._added, length))
        targets = [*self._views(self._rows[-1]), self._rows[-1][self._size : self._size + len(values)]]
        (torch._foreach_add_ if adds else torch._foreach_copy_)(targets, [*self._gradients(), values])
        for parameter in self._parameters:
            parameter.grad = None
        self._added += 1

    def finish(self) -> Tensor:
        total = self._rows[0] if self._worker.world_size == 1 else self._add_across_workers()
        self._rows, self._added = [], 0
        for parameter, gradient in zip(self._parameters, self._views(total), strict=True):
            parameter.grad = gradient
        return total[self._size : self._size + self._value_count].clone()

    def _add_across_workers(self) -> Tensor:
        workers, total = self._worker.world_size, self._rows[0]
        slices = [row.view(workers, -1) for row in self._rows]
        outgoing = slices[0] if len(slices) == 1 else torch.stack(slices, dim=1).flatten(0, 1)
        incoming = self._buffer("incoming", sum(self._row_counts) * outgoing.shape[1]).view(-1, outgoing.shape[1])
        dist.all_to_all_single(incoming, outgoing, self._row_counts, [len(slices)] * workers)
        sums = total.view(workers, -1)
        own_sum = torch.add(incoming[0], incoming[1], out=sums[self._worker.rank])
        for row in incoming[2:]:
            own_sum += row
        for rank, part in enumerate(sums):  # in place: Gloo's all-gather copies, and takes over twice as long
            dist.broadcast(part, rank)
        return total
