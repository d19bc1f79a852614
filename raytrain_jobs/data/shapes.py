"""The one record that shape formats are read into. Segmentation draws masks from it, and counting takes points."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from raytrain_jobs.data.validation import fault, warn

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)
"""What a parser raises on a file that has another structure."""


@dataclass(frozen=True)
class Shape:
    """One labelled object, in pixels. It has those of the four forms that its file gives."""

    category: str
    points: np.ndarray | None = None
    """float32 [N, 2]: x and y."""
    box: tuple[float, float, float, float] | None = None
    """Left, top, width and height."""
    polygons: Sequence[ArrayLike] = ()
    """Each is [N, 2], or those numbers in one row."""
    run_lengths: Mapping[str, Any] | None = None
    """COCO's `size` and `counts`."""
    id: object = None
    """What its file calls it, for messages."""


@dataclass(frozen=True)
class LabelledImage:
    name: str
    split: str
    image: Path
    file: Path
    """The file that holds its labels."""
    size: tuple[int, int] | None
    """The (height, width) at which it was labelled, if that file says."""
    shapes: list[Shape]


@dataclass(frozen=True)
class ShapeLabels:
    """What the reader of a format with shapes returns."""

    images: list[LabelledImage]
    categories: Sequence[str] = ()
    """In the format's own order, where it has one."""
    counts_boxes: bool = False
    """Whether a box counts as a point at its centre. In other formats, boxes often mark regions."""

    def by_split(self) -> dict[str, list[LabelledImage]]:
        """Each split in the order of its names."""
        splits: dict[str, dict[Path, LabelledImage]] = defaultdict(dict)
        for entry in self.images:
            if splits[entry.split].setdefault(entry.image, entry) is not entry:
                fault(entry.image, f"{entry.image} is labelled twice; remove one entry, or pick one in data.labels.")
        return {split: sorted(entries.values(), key=lambda entry: entry.name) for split, entries in splits.items()}

    def warn_of_unlabelled(self, images: Sequence[Path]) -> Self:
        labelled = {entry.image for entry in self.images}
        warn("Left out, for want of labels", [image for image in images if image not in labelled])
        return self


def as_points(values: object) -> np.ndarray:
    points = np.asarray(values, dtype=np.float32)
    if points.size and points.shape[-1:] != (2,):
        raise ValueError(f"its points have the shape {list(points.shape)}, not [N, 2]")
    if not np.isfinite(points).all():
        raise ValueError("a point is not a number")
    return points.reshape(-1, 2)


def stated_size(height: float | str | None, width: float | str | None) -> tuple[int, int] | None:
    return (round(float(height)), round(float(width))) if height and width else None
