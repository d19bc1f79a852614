"""A task's torchmetrics. They are fed each sample once and in order, so no state is merged between workers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raytrain_jobs.engine.task import TaskParts, UsesTorchmetrics
from raytrain_jobs.engine.transfers import to_device
from raytrain_jobs.errors import InputError, explained


def own_metrics(task: TaskParts, device: torch.device) -> "OwnMetrics | None":
    metrics = task.training.build_metrics() if isinstance(task.training, UsesTorchmetrics) else None
    if metrics is not None and not hasattr(metrics, "items"):
        raise InputError(f"The task's build_metrics returns a {type(metrics).__name__}; return a dict of torchmetrics.")
    return OwnMetrics(dict(metrics.items()), device) if metrics else None


class OwnMetrics:
    def __init__(self, metrics: dict[str, Any], device: torch.device) -> None:
        from torchmetrics import Metric, MetricCollection  # which the task has just used

        with explained(ValueError, "The task's build_metrics is wrong", "return a dict of torchmetrics"):
            # Compute groups would take two metrics for one, if they agree on the first sample.
            self._metrics = MetricCollection(metrics, compute_groups=False).to(device)
        self._device = device
        self._metrics.reset()
        for metric in (module for module in self._metrics.modules() if isinstance(module, Metric)):
            metric.distributed_available_fn = lambda: False  # each worker has seen every sample

    def update(self, by_index: Mapping[int, Any], names: Sequence[str]) -> None:
        for index, inputs in by_index.items():
            problem = f"The task's metrics refuse the sample {names[index]}"
            fix = "have metric_inputs return the arguments of their `update`"
            with explained((ValueError, RuntimeError, TypeError), problem, fix):
                self._metrics.update(*to_device(inputs, self._device))

    def compute(self) -> dict[str, float]:
        """A result with several numbers, such as one a class, gives NAME_0, NAME_1..."""
        flat = {}
        for name, result in self._metrics.compute().items():
            if not isinstance(result, torch.Tensor | float | int):
                raise InputError(
                    f"The task's metric {name} gives a {type(result).__name__}; use one that gives a tensor."
                )
            for place, value in np.ndenumerate(torch.as_tensor(result).double().cpu().numpy()):
                flat["_".join([name, *map(str, place)])] = float(value)
        return flat
