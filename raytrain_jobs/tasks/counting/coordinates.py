"""What bare numbers mean: pixels or shares of the image, and a box's corner or its centre."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from raytrain_jobs.data.listing import name_below
from raytrain_jobs.data.scan import image_sizes
from raytrain_jobs.data.shapes import as_points
from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import name_some
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.points import PointLayout, PointRecord, Splits, choose_categories
from raytrain_jobs.tasks.counting.tables import Row, Table

KEYS = ["images", "labels", "categories", "by_category", "units", "box_origin"]
_PERCENT = 100
_LEAST_POINTS_TO_ASK = 20
_UNLIKELY = 1e-4


@dataclass
class Marks:
    """An image's rows of numbers."""

    split: str
    image: Path
    file: Path
    rows: list[tuple[float, ...]] = field(default_factory=list)
    """x, y, width and height; the last two are 0 unless x and y may be a box's corner."""
    categories: list[str] = field(default_factory=list)
    says_percent: bool = False
    unnamed_columns: int = 0

    def add(self, table: Table, row: Row, where: str) -> None:
        if numbers := table.numbers(row, where):
            self.rows.append(numbers)
            self.categories.append(row.get("category") or "point")


def points_from_marks(marks: list[Marks], root: Path, config: CountDataConfig, sources: list[Path]) -> PointLayout:
    choose_categories(Counter(name for one in marks for name in one.categories), config)
    rows = [np.array(one.rows, np.float64).reshape(-1, 4) for one in marks]
    if config.categories:
        rows = [of[np.isin(one.categories, config.categories)] for one, of in zip(marks, rows, strict=True)]
    every, files = np.concatenate([np.zeros((0, 4)), *rows]), list(dict.fromkeys(one.file for one in marks))
    is_auto, choices = config.units == "auto" and config.reading > 1, {}
    wholes = [
        {"percent": _PERCENT, "fraction": 1}.get(config.units, _PERCENT * (is_auto and one.says_percent))
        for one in marks
    ]
    may_be_percent = is_auto and not any(wholes) and len(every) > 0 and 1 < every[:, :2].max() <= _PERCENT + 1
    has_sides = every[:, 2:].any() and (config.reading > 1 or config.box_origin != "auto")
    if any(wholes) or may_be_percent or has_sides:
        found = image_sizes(config.root, [one.image for one in marks], config.exif)
        sides = [np.array((size or (1, 1))[::-1], np.float64) for size in found]  # an unreadable image is a fault
        rows = [
            of * np.tile(side, 2) / whole if whole else of for of, side, whole in zip(rows, sides, wholes, strict=True)
        ]
        every, limits = np.concatenate(rows), np.repeat(sides, [len(of) for of in rows], axis=0)
        if is_auto and any(wholes):
            assume("Numbers that are marked with % are percentages of the image's width and height (data.units).")
        if may_be_percent:
            _doubt_pixels(every[:, :2], limits, files)
        if has_sides and not (every[:, 2:] == limits).all():  # else they are the image's own
            choices["data.box_origin"] = origin = _origin(every, limits, files, config)
            rows = [of[:, :2] + of[:, 2:] / 2 for of in rows] if origin == "corner" else rows
            rows = [(of[:, :2] + of[:, 2:]) / 2 for of in rows] if origin == "two_corners" else rows
    splits = Splits()
    for one, of in zip(marks, rows, strict=True):
        names = (name for name in one.categories if not config.categories or name in config.categories)
        apart = tuple(names) if config.by_category else ()
        record = PointRecord(name_below(one.image, root), one.image, as_points(of[:, :2]), None, one.file, apart)
        splits.setdefault(one.split, []).append(record)
    splits = {split: sorted(records, key=lambda record: record.name) for split, records in splits.items()}
    return PointLayout(splits, choices, sources=list(dict.fromkeys([*sources, *files])))


def _doubt_pixels(points: np.ndarray, limits: np.ndarray, files: list[Path]) -> None:
    """Where chance would hardly put all the points within 100 pixels of the top left corner."""
    if np.prod(np.minimum(1, _PERCENT / limits)) > _UNLIKELY or np.median(limits.max(axis=1)) < 1.25 * _PERCENT:
        return
    found = f"All {len(points)} points have x and y up to 100, as percentages do, though the images are larger"
    if len(points) >= _LEAST_POINTS_TO_ASK and (points.max(axis=0) > _PERCENT / 2).all():
        names = name_some([str(file) for file in files], 2)
        fault(files[0], f"{found}, in {names}; set data.units=percent, or data.units=pixels if they are pixels.")
    else:
        warn(f"{found}; they are read as pixels, unless data.units=percent", files)


def _origin(boxes: np.ndarray, limits: np.ndarray, files: list[Path], config: CountDataConfig) -> str:
    """The reading by which fewer boxes overhang their images."""
    if config.box_origin != "auto":
        return config.box_origin
    starts = {"corner": boxes[:, :2], "centre": boxes[:, :2] - boxes[:, 2:] / 2}
    out = {name: int(((at < -1) | (at + boxes[:, 2:] > limits + 1)).any(axis=1).sum()) for name, at in starts.items()}
    origin, other = ("corner", "centre") if 2 * out["corner"] < out["centre"] else ("centre", "corner")
    taken = f"x and y are taken for each box's {'top left ' * (origin == 'corner')}{origin}, and its centre counts"
    why = f"{out[origin]} boxes then overhang their image, and {out[other]} with data.box_origin={other}"
    if 2 * out[origin] < out[other]:
        assume(f"In {name_some([file.name for file in files], 2)}, {taken}: {why}.")
    else:
        warn(f"{taken}, but they may be its {other}: {why}", files)
    return origin
