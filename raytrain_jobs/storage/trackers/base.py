from collections.abc import Mapping

import numpy as np


class Tracker:
    """The one interface of all trackers. This one keeps nothing."""

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Steps arrive in order."""

    def add_picture(self, step: int, tag: str, pixels: np.ndarray) -> None:
        """`pixels` is uint8 [H, W, 3]."""

    def flush(self) -> None:
        """Returns once all that was added is stored."""

    def close(self, state: str = "finished") -> None:
        """`state` is that of run.json."""
