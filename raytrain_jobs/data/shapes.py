"""The one record that shape formats are read into. Segmentation draws masks from it, and counting takes points."""

import io
import math
from base64 import b64decode
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from raytrain_jobs.data.validation import fault, warn
from raytrain_jobs.errors import InputError, name_some

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
"""What a parser raises on a file that has another structure."""
Box = tuple[float, float, float, float]
Size = tuple[int, int]
_ELLIPSE_VERTICES = 96


@dataclass(frozen=True)
class Shape:
    """One labelled object, in pixels. It has those of the forms that its file gives."""

    category: str
    points: np.ndarray | None = None
    """float32 [N, 2]: x and y."""
    box: Box | None = None
    """Left, top, width and height."""
    polygons: Sequence[ArrayLike] = ()
    """Each is [N, 2], or those numbers in one row."""
    run_lengths: Mapping[str, Any] | None = None
    """COCO's `size` and `counts`."""
    id: object = None
    """What its file calls it, for messages."""
    pixels: Callable[[Size], np.ndarray] | None = None
    """What a brush covers in an image of this height and width, as bool [H, W]."""
    is_pose: bool = False
    """Whether `points` are the labelled keypoints of one object, and not an object each."""
    layer: int = 0
    """Higher ones cover lower ones."""
    problem: str = ""
    """Why its area cannot be read. That is a fault only where the area is needed."""

    @property
    def has_area(self) -> bool:
        return bool(self.box or len(self.polygons) or self.run_lengths is not None or self.pixels or self.problem)


@dataclass(frozen=True)
class LabelledImage:
    name: str
    split: str
    image: Path
    file: Path
    """The file that holds its labels."""
    size: Size | None
    """The (height, width) at which it was labelled, if that file says."""
    shapes: list[Shape]


@dataclass(frozen=True)
class ShapeLabels:
    """What the reader of a format with shapes returns."""

    images: list[LabelledImage]
    categories: Sequence[str] = ()
    """In the format's own order, where it has one."""
    counts_boxes: bool = False
    """Whether a box counts at its centre even where there are points. In other formats, it may then mark a region."""
    sources: Sequence[Path] = ()
    """The lists, tables of names and such that were read beside the images' own `file`."""
    groups_points: bool = False
    """Whether what the format calls the keypoints of one object are evidently objects themselves."""

    def files(self) -> list[Path]:
        return list(dict.fromkeys([*self.sources, *(entry.file for entry in self.images)]))

    def by_split(self) -> dict[str, list[LabelledImage]]:
        """Each split in the order of its names."""
        splits: dict[str, dict[Path, LabelledImage]] = defaultdict(dict)
        for entry in self.images:
            if splits[entry.split].setdefault(entry.image, entry) is not entry:
                files = " and ".join(dict.fromkeys(str(one.file) for one in (splits[entry.split][entry.image], entry)))
                problem = f"{entry.image} is labelled twice, in {files}"
                fault(entry.image, f"{problem}; remove one entry, or pick one in data.labels.", sample=entry.image)
        return {split: sorted(entries.values(), key=lambda entry: entry.name) for split, entries in splits.items()}

    def warn_of_unlabelled(self, images: Iterable[Path]) -> Self:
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


def stated_size(height: float | str | None, width: float | str | None) -> Size | None:
    """Some tools write 0 where they do not know it."""
    size = (round(float(height or 0)), round(float(width or 0)))
    return size if all(size) else None


def tally(counts: Counter[str]) -> str:
    return name_some([f"{name} ({count})" for name, count in counts.most_common()], 8)


def check_categories(chosen: Sequence[str] | None, counts: Counter[str]) -> None:
    for category in (category for category in chosen or [] if category not in counts):
        raise InputError(f"data.categories has {category!r}, and the labels have {tally(counts)}; choose from those.")


def extent(corners: ArrayLike) -> Box:
    """The upright box around points."""
    points = np.asarray(corners, np.float64).reshape(-1, 2)
    (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    return left, top, right - left, bottom - top


def corners_of(box: Box) -> np.ndarray:
    left, top, width, height = box
    return np.array([[left, top], [left + width, top], [left + width, top + height], [left, top + height]])


def rectangle(category: str, box: Box, degrees: float = 0, pivot: ArrayLike | None = None) -> Shape:
    """It turns clockwise, by default about its centre."""
    if not math.isfinite(sum(box) + degrees):
        raise ValueError("it is not four numbers")
    if not degrees:
        return Shape(category, box=box)
    corners = corners_of(box)
    return Shape(category, polygons=[_turned(corners, degrees, corners.mean(axis=0) if pivot is None else pivot)])


def ellipse(category: str, centre: ArrayLike, radii: ArrayLike, degrees: float = 0) -> Shape:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTICES, endpoint=False)
    outline = np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii + centre
    return Shape(category, polygons=[as_points(_turned(outline, degrees, centre))])


def _turned(points: np.ndarray, degrees: float, pivot: ArrayLike) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.subtract(points, pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot


def placed(patch: np.ndarray, left: int, top: int, size: Size) -> np.ndarray:
    """A mask of the whole image, from one of a part that may overhang it."""
    whole, inside = np.zeros(size, bool), patch[max(0, -top) :, max(0, -left) :]
    window = whole[max(0, top) :, max(0, left) :][: inside.shape[0], : inside.shape[1]]
    window[:] = inside[: window.shape[0], : window.shape[1]]
    return whole


def embedded_mask(text: str) -> np.ndarray:
    """From a PNG in base64, or a data URL of one."""
    try:
        with Image.open(io.BytesIO(b64decode(text.rpartition(",")[2])), formats=["PNG"]) as image:
            return np.asarray(image.getchannel("A") if "A" in image.mode else image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("its mask is not a PNG image") from error
