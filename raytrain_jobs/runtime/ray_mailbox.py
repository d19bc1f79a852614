"""The line between the workers and the driver. `ray.train.report` is a barrier, too slow for progress."""

import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.events import Event, Saved, Started, Validated

if TYPE_CHECKING:
    from raytrain_jobs.engine.worker import Worker

BEAT_SECONDS = 0.5
"""A call takes about 2 ms from the cores that the workers train on."""


@dataclass
class Mail:
    pickled: list[bytes] = field(default_factory=list)
    """Messages stay pickled on the way, so that the mailbox starts without importing torch."""
    activities: dict[int, tuple[int, str | None]] = field(default_factory=dict)
    """Of the ranks heard from since the last collection."""
    controller: Any = None
    """A reference to Ray's controller. The handle itself would make the mailbox import Ray Train."""

    def messages(self) -> list[Any]:
        return [pickle.loads(message) for message in self.pickled]


def pickle_each(*messages: object) -> list[bytes]:
    return [pickle.dumps(message) for message in messages]


class _Mailbox:
    def __init__(self) -> None:
        self._mail, self._stop = Mail(), False

    def post(self, mail: Mail) -> bool:
        """Returns whether the driver wants the run to stop."""
        self._mail.pickled += mail.pickled
        self._mail.activities |= mail.activities
        self._mail.controller = mail.controller or self._mail.controller
        return self._stop

    def collect(self, stop: bool) -> Mail:
        mail, self._mail, self._stop = self._mail, Mail(), stop
        return mail


class _Counter:
    count = 0

    def add(self) -> int:
        self.count += 1
        return self.count


def _start_beside_driver(kind: type, name: str | None = None) -> ActorHandle:
    """The driver's node outlives any worker's."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here, name=name)(kind).remote()


def start_mailbox(name: str | None = None) -> ActorHandle:
    return _start_beside_driver(_Mailbox, name)


def start_counter() -> ActorHandle:
    return _start_beside_driver(_Counter)


def post(mailbox: ActorHandle, *messages: object) -> None:
    mailbox.post.remote(Mail(pickle_each(*messages)))


def introduce(mailbox: ActorHandle, controller: object) -> None:
    """It runs in Ray's controller, which imports this module for it, and should not import the loop."""
    mailbox.post.remote(Mail(controller=ray.put(controller)))


@contextlib.contextmanager
def stop_requests(mailbox: ActorHandle) -> Iterator[threading.Event]:
    """An event that is set once the mailbox's driver wants to stop."""
    stop, closed = threading.Event(), threading.Event()

    def listen() -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):
            while not (stop.is_set() or closed.wait(BEAT_SECONDS)):
                if ray.get(mailbox.post.remote(Mail())):
                    stop.set()

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield stop
    finally:
        closed.set()


_SILENT_SECONDS = 10 * BEAT_SECONDS


@dataclass(frozen=True)
class Fault:
    """An error that a restart would only repeat. It travels as a value, since Ray retries whatever is raised."""

    error: InputError | RunError
    traceback: str


class Workers(Enum):
    """What has become of the group of workers."""

    STARTED = auto()
    FAILED = auto()
    """Ray restarts them if it has retries left."""
    RETURNED = auto()
    """The loop has ended by itself."""
    SHUT_DOWN = auto()


Message = Event | Fault | Workers


class Heartbeat:
    """Posts a worker's progress from a thread, so that an ordinary step never waits for the driver."""

    def __init__(self, mailbox: ActorHandle, worker: "Worker") -> None:
        self._outbox: deque[Message] = deque()
        self._posting = threading.Lock()
        self.stop_requested = False
        self._mailbox, self._worker, self._closed = mailbox, worker, threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        """What happens once is posted before this returns, so that it outlives a worker that is killed next."""
        self._outbox.append(message)
        if isinstance(message, Started | Validated | Saved):
            with contextlib.suppress(ray.exceptions.RayActorError):
                self._post()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _beat(self) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):  # the driver has gone, and so will we
            while not self._closed.wait(BEAT_SECONDS):
                self._post()
            self._post()

    def _post(self) -> None:
        with self._posting:
            messages = [self._outbox.popleft() for _ in range(len(self._outbox))]
            mail = Mail(pickle_each(*messages), {self._worker.rank: self._worker.activity})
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
