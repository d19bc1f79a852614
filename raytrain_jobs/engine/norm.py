"""Batch norm across micro-batches: each is normalised by itself, and the statistics move once a step."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase


def start_training_mode(model: nn.Module) -> None:
    """`model.train()`, except that a norm layer whose parameters are frozen keeps its statistics too."""
    model.train()
    for layer in model.modules():
        if isinstance(layer, _NormBase) and layer.affine and not layer.weight.requires_grad:
            layer.eval()


class RunningStatistics:
    """Every micro-batch starts from the step's statistics; the mean of their results is the update."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats
        ]
        self._buffers: list[Tensor] = [
            getattr(layer, name) for layer in layers for name in ("running_mean", "running_var")
        ]
        self._counters: list[Tensor] = [getattr(layer, "num_batches_tracked") for layer in layers]  # noqa: B009
        self._none = torch.zeros(0, device=device)
        self._start = self._flat()
        self._start_counts = [counter.clone() for counter in self._counters]

    def take(self) -> Tensor:
        """The statistics as one micro-batch left them. The model gets the step's own back."""
        moved = self._flat()
        self._write()
        return moved

    def commit(self, mean: Tensor) -> None:
        self._start = mean
        if self._counters:
            torch._foreach_add_(self._start_counts, 1)
        self._write()

    def _flat(self) -> Tensor:
        return torch.cat([self._none, *self._buffers])

    def _write(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._buffers, self._start.split([len(buffer) for buffer in self._buffers]))
            torch._foreach_copy_(self._counters, self._start_counts)
