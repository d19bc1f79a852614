"""Copies of a run's history in experiment trackers."""

from collections.abc import Mapping


class Tracker:
    """Is made from an id that stays the same across restarts, and the job."""

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Steps arrive in order."""

    def flush(self) -> None:
        """Returns once all that was added is stored."""

    def close(self, state: str) -> None:
        """`state` is that of run.json."""
