"""Waiting for a busy or growing cluster: visibly, and under a limit."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import PlacementGroup

from raytrain_jobs.config.section import seconds
from raytrain_jobs.errors import QueueTimeout
from raytrain_jobs.events import Queued
from raytrain_jobs.runtime.placement import Placement

_FIRST_NOTICE_SECONDS = 4
_REMINDER_SECONDS = 60


class Queue:
    def __init__(self, placement: Placement, show: Callable[[Queued], None]) -> None:
        self._placement, self._show = placement, show
        self._key = "queue_timeout" if placement.settings.queue_timeout else "timeout"
        self._limit = getattr(placement.settings, self._key)
        self.limit_seconds = max(seconds(self._limit), _FIRST_NOTICE_SECONDS)
        self.leave()

    def leave(self) -> None:
        self._since: float | None = None
        self._notice_after = _FIRST_NOTICE_SECONDS

    def wait(self) -> None:
        """Call it often while the workers have no machines."""
        self._since = self._since or time.monotonic()
        waited = time.monotonic() - self._since
        if waited > self.limit_seconds:
            problem = f"Within run.{self._key} ({self._limit}), the cluster has not given {self._placement}."
            raise QueueTimeout(f"{problem} {self._free()}")
        if waited > self._notice_after:
            self._notice_after += _REMINDER_SECONDS
            limit = f"Waited {waited:.0f}s, of {self._limit} at most (run.queue_timeout)."
            self._show(Queued(f"Waiting for the cluster to give {self._placement}. {self._free()} {limit}"))

    def _free(self) -> str:
        free, total, parts = ray.available_resources(), ray.cluster_resources(), []
        for name in self._placement.resources:
            size, unit = (2**20, "MiB of memory") if name == "memory" else (1, name)
            amounts = (round(counts.get(name, 0) / size, 2 * (size == 1)) for counts in (free, total))
            parts.append("{:g} of {:g} ".format(*amounts) + unit)
        return f"Free on all its nodes: {', '.join(parts)}."


@contextmanager
def reserved(placement: Placement, show: Callable[[Queued], None]) -> Iterator[PlacementGroup]:
    """A bundle for each worker, for work outside Ray Train."""
    settings, queue = placement.settings, Queue(placement, show)
    selectors = [settings.label_selector] * placement.least if settings.label_selector else None
    bundles = [placement.bundle] * placement.least
    group = ray.util.placement_group(bundles, settings.placement_strategy, bundle_label_selector=selectors)
    try:
        while not group.wait(1):
            queue.wait()
        yield group
    finally:
        ray.util.remove_placement_group(group)
