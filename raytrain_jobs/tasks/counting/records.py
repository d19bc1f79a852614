"""What every layout is read into."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Record:
    name: str
    image: Path
    points: np.ndarray
    """float32 [N, 2]: x and y in pixels, as labelled."""
    size: tuple[int, int] | None = None
    """The (height, width) at which the image was labelled, if the labels say."""


Splits = dict[str, list[Record]]


@dataclass(frozen=True)
class Layout:
    splits: Splits
    format: str


def as_points(values: object) -> np.ndarray:
    points = np.asarray(values, dtype=np.float32)
    if points.size and points.shape[-1:] != (2,):
        raise ValueError(f"its points have the shape {list(points.shape)}, not [N, 2]")
    if not np.isfinite(points).all():
        raise ValueError("a point is not a number")
    return points.reshape(-1, 2)
