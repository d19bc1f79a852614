"""What workers tell the driver about themselves, and how the driver notices that one is stuck."""

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import ray

from raytrain_jobs.engine.events import Event
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.runtime.ray_mailbox import BEAT_SECONDS, Mail, seal

_SILENT_SECONDS = 25 * BEAT_SECONDS


@dataclass(frozen=True)
class Fault:
    """An error that a restart would only repeat. It travels as a value, since Ray retries whatever is raised."""

    error: InputError | RunError
    traceback: str


@dataclass(frozen=True)
class Lost:
    """The workers have failed, and Ray restarts them if it has retries left."""


Message = Event | Fault | Lost


class Heartbeat:
    """Posts a worker's messages from a thread, so that a step never waits for the driver."""

    def __init__(self, mailbox: Any, worker: Worker) -> None:
        self.outbox: deque[Message] = deque()
        self.stop_requested = False
        self._mailbox, self._worker, self._closed = mailbox, worker, threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _beat(self) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):  # the driver has gone, and so will we
            while not self._closed.wait(BEAT_SECONDS):
                self._post()
            self._post()

    def _post(self) -> None:
        messages = [self.outbox.popleft() for _ in range(len(self.outbox))]
        mail = Mail(seal(*messages), {self._worker.rank: self._worker.activity})
        self.stop_requested = ray.get(self._mailbox.post.remote(mail))


class Watchdog:
    """Notices when no worker has moved for a while, and names those that the others wait for."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._activities: dict[int, tuple[int, str | None]] = {}
        self._heard_at: dict[int, float] = {}
        self._moved_at = time.monotonic()

    def observe(self, activities: dict[int, tuple[int, str | None]]) -> None:
        now = time.monotonic()
        if activities.items() - self._activities.items():
            self._moved_at = now
        self._activities |= activities
        self._heard_at |= dict.fromkeys(activities, now)

    @property
    def has_workers(self) -> bool:
        return bool(self._activities)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._moved_at

    def culprits(self) -> str:
        found = []
        for rank, (_, doing) in sorted(self._activities.items()):
            if time.monotonic() - self._heard_at[rank] > _SILENT_SECONDS:
                found.append(f"rank {rank} does not answer")
            elif doing is not None:
                found.append(f"rank {rank} is stuck {doing}")
        return ", ".join(found) or f"ranks {sorted(self._activities)} all wait for each other"
