"""The two ways in which the gradients of a step's micro-batches become their mean on every worker."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_jobs.engine.plan import share
from raytrain_jobs.engine.worker import Worker


class Exchange(ABC):
    """For each micro-batch: run `module` and backward inside `micro_batch`, then `add`. Then `finish`.

    A parameter that a micro-batch did not use counts as zero.
    """

    module: nn.Module
    loss_weight: float

    def __init__(self, parameters: list[nn.Parameter], worker: Worker, micro_batches: int) -> None:
        self._parameters, self._worker, self._micro_batches = parameters, worker, micro_batches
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


class OverlappedExchange(Exchange):
    """DDP, once a step, during the last backward pass. Worker counts agree up to rounding."""

    def __init__(self, module: nn.Module, parameters: list[nn.Parameter], worker: Worker, micro_batches: int):
        super().__init__(parameters, worker, micro_batches)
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


class OrderedExchange(Exchange):
    """Adds in micro-batch order, so that the bits do not depend on who ran which micro-batch.

    Each worker owns a slice of the flat gradient: all-to-all, add in order, all-gather.
    """

    def __init__(self, module: nn.Module, parameters: list[nn.Parameter], worker: Worker, micro_batches: int):
        super().__init__(parameters, worker, micro_batches)
        self.module = module
        self.loss_weight = 1 / micro_batches
        self._sizes = [parameter.numel() for parameter in parameters]
        self._value_count = 0

    def add(self, values: Tensor) -> None:
        self._value_count = len(values)
        padding = values.new_zeros(-(sum(self._sizes) + len(values)) % self._worker.world_size)
        row = torch.cat([*(gradient.reshape(-1) for gradient in self._gradients()), values, padding])
        for parameter in self._parameters:
            parameter.grad = None
        if self._worker.rank == 0 and self._rows:
            self._rows[0] += row  # rank 0's micro-batches come first, so it can add as it goes
        else:
            self._rows.append(row)

    def finish(self) -> Tensor:
        total = self._rows[0] if self._worker.world_size == 1 else self._add_across_workers()
        self._rows = []
        *gradients, values = total[: sum(self._sizes) + self._value_count].split([*self._sizes, self._value_count])
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))
        return values.clone()

    def _add_across_workers(self) -> Tensor:
        workers = self._worker.world_size
        row_counts = [1] + [len(share(self._micro_batches, rank, workers)) for rank in range(1, workers)]
        outgoing = torch.stack([row.view(workers, -1) for row in self._rows], dim=1).flatten(0, 1)
        incoming = outgoing.new_empty(sum(row_counts), outgoing.shape[1])
        dist.all_to_all_single(incoming, outgoing, row_counts, [len(self._rows)] * workers)
        own_slice = incoming[0]
        for row in incoming[1:]:
            own_slice += row
        total = self._rows[0]
        dist.all_gather(list(total.view(workers, -1)), own_slice)
        return total
