"""What the loop tells whoever is watching."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Started:
    step: int
    total_steps: int
    workers: int
    device: str
    precision: str


@dataclass(frozen=True)
class Stepped:
    step: int
    epoch: int
    losses: dict[str, float]
    """Means over the last few steps, as are the figures below."""
    lr: float
    samples_per_second: float
    data_wait: float
    """The share of the time spent waiting for data."""
    peak_memory_bytes: int
    seconds_left: float


@dataclass(frozen=True)
class Validated:
    step: int
    metrics: dict[str, float]
    table: list[dict[str, Any]]
    is_best: bool
    is_last: bool


@dataclass(frozen=True)
class Saved:
    step: int
    final_step: int
    """The last step whose history is complete: this one, unless its validation is still due."""


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Queued(Notice):
    """The cluster has no room for the workers yet. The text says what they need."""


@dataclass(frozen=True)
class Restarted(Notice):
    """Ray has started the workers again, whether or not the last ones had begun to train."""


@dataclass(frozen=True)
class Waiting:
    """Nothing new. It lets the watcher end the run between other events."""


Event = Waiting | Started | Stepped | Validated | Saved | Notice
