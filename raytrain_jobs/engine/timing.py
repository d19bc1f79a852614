"""Where a step's time goes, measured without waiting for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function


class Stopwatch:
    """Adds up the seconds for which it is `running`.

    The host runs ahead of a GPU, so `on_device` it measures between events in the GPU's queue.
    """

    def __init__(self, name: str, on_device: bool = False) -> None:
        self._name, self._on_device = name, on_device
        self._started: Any = None
        self._spans: list[tuple[Any, Any]] = []

    def _now(self) -> Any:
        if not self._on_device:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def start(self) -> None:
        if self._started is None:
            self._started = self._now()

    @contextmanager
    def running(self) -> Iterator[None]:
        """From now, unless it has been started already. A profiler's trace shows the block under the name."""
        self.start()
        with record_function(self._name):
            yield
        self._spans.append((self._started, self._now()))
        self._started = None

    @contextmanager
    def started_by_gradient(self, parameter: Tensor) -> Iterator[None]:
        with parameter.register_post_accumulate_grad_hook(lambda _: self.start()):
            yield

    def take(self) -> float:
        """The seconds since the last call. On a device, the host must have waited for it after the last span."""
        spans, self._spans = self._spans, []
        return sum(start.elapsed_time(end) / 1000 if self._on_device else end - start for start, end in spans)
