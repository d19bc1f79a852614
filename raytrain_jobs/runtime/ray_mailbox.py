"""The line between the workers and the driver. `ray.train.report` is a barrier, too slow for progress."""

import pickle
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

BEAT_SECONDS = 0.2


@dataclass
class Mail:
    sealed: list[bytes] = field(default_factory=list)
    """Messages stay pickled on the way, so that the mailbox starts without importing torch."""
    activities: dict[int, tuple[int, str | None]] = field(default_factory=dict)
    """Of the ranks heard from since the last collection."""
    controller: Any = None
    """A reference to the handle of Ray's controller. The handle itself would make the mailbox import Ray Train."""

    def messages(self) -> list[Any]:
        return [pickle.loads(message) for message in self.sealed]


def seal(*messages: object) -> list[bytes]:
    return [pickle.dumps(message) for message in messages]


class _Mailbox:
    def __init__(self) -> None:
        self._mail, self._stop = Mail(), False

    def post(self, mail: Mail) -> bool:
        """Returns whether the driver wants the run to stop."""
        self._mail.sealed += mail.sealed
        self._mail.activities |= mail.activities
        self._mail.controller = mail.controller or self._mail.controller
        return self._stop

    def collect(self, stop: bool) -> Mail:
        mail, self._mail, self._stop = self._mail, Mail(), stop
        return mail


def start_mailbox() -> Any:
    """On the driver's node, which outlives any worker's."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(_Mailbox).remote()
