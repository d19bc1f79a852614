"""From a folder to checked points."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from raytrain_jobs.data.rasters import Tile, in_tiles
from raytrain_jobs.data.registry import Entry, read_data
from raytrain_jobs.data.shapes import ShapeLabels, as_points
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.config import CountDataConfig, CountingJob
from raytrain_jobs.tasks.counting.from_shapes import points_from_shapes
from raytrain_jobs.tasks.counting.points import PointLayout, PointRecord

_OPTIONAL_KEYS = ("images", "labels", "columns", "annotator", "units", "box_origin", "dots")
_KEYS_OF_SHAPES = ("categories", "by_category", "counted")
_USUAL_SHARE_OF_REPEATS = 0.01  # the published data sets have a few


def read_points(job: CountingJob, root: Path) -> PointLayout:
    format, found = read_data("counting", job, root, Layout, _own_record)
    format.refuse_unused(job.data, [*_OPTIONAL_KEYS, *(() if isinstance(found, ShapeLabels) else _KEYS_OF_SHAPES)])
    if isinstance(found, ShapeLabels):
        found = points_from_shapes(found, job.data)
    layout = found if isinstance(found, Layout) else Layout(found)
    format.refuse_unused(job.data, ["tile"] * ("columns" in format.keys))
    if layout.is_lazy:
        return PointLayout(layout.splits, format=format.name, sources=layout.sources)
    files = [record.file for records in layout.splits.values() for record in records if record.file]
    choices, sources = getattr(layout, "choices", {}), list(dict.fromkeys([*layout.sources, *files]))
    layout = PointLayout(_settle_repeats(layout.splits, job.data), choices, format=format.name, sources=sources)
    return in_tiles(layout, job.data.root, job.data.tile, lambda one: [one.image], _window) if job.data.tile else layout


def _window(record: PointRecord, tile: Tile) -> PointRecord:
    """A point outside the image goes to the nearest window, and lies outside that."""
    (top, left, bottom, right), (height, width) = tile.window, tile.whole_size
    if record.size not in (None, (height, width)):
        raise InputError(_of_another_size(record, height, width))
    pixels = np.floor(record.points).clip(0, (width - 1, height - 1))
    is_inside = ((pixels >= (left, top)) & (pixels < (right, bottom))).all(axis=1)
    points = record.points[is_inside] - np.array([left, top], np.float32)
    categories = tuple(compress(record.categories, is_inside))
    return PointRecord(f"{record.name}/{tile.window}", tile.of(record.image), points, None, record.file, categories)


def _of_another_size(record: PointRecord, height: int, width: int) -> str:
    problem = f"has the height and width {height, width}, but was labelled at {record.size}"
    return f"{record.image} {problem}; label it as it is now."


def _settle_repeats(
    splits: Mapping[str, Sequence[PointRecord]], config: CountDataConfig
) -> Mapping[str, Sequence[PointRecord]]:
    records = [record for records in splits.values() for record in records]
    repeats = [(one, extra) for one in records if (extra := len(one.points) - len(one.without_repeats().points))]
    if not (count := sum(extra for _, extra in repeats)):
        return splits
    found = f"{count} points lie exactly on another (in {name_some([one.image.name for one, _ in repeats], 3)})"
    files = list(dict.fromkeys(record.file or record.image for record, _ in repeats))
    if config.repeated_points == "drop":
        assume(f"{found}, and do not count (data.repeated_points).")
        return {split: [record.without_repeats() for record in of] for split, of in splits.items()}
    problem = f"{found}, as when rows are pasted twice; they count unless data.repeated_points=drop"
    if count > _USUAL_SHARE_OF_REPEATS * sum(len(record.points) for record in records):
        warn(problem, files)
    else:
        assume(f"{problem}: {name_some([file.name for file in files], 3)}.")
    return splits


def _own_record(name: str, folder: Path, entry: Entry) -> PointRecord:
    return PointRecord(name, folder / entry["image"], as_points(entry["points"]))


def check_points(config: CountDataConfig, records: list[PointRecord], sizes: Sequence[Sequence[int] | None]) -> None:
    """`sizes` are the images' heights and widths, or None for one that cannot be read."""
    root, strays, total, outside = config.root, [], 0, 0
    for record, size in zip(records, sizes, strict=True):
        if size is None:
            continue
        height, width = size
        if record.size not in (None, (height, width)):
            fault(record.image, _of_another_size(record, height, width), sample=record.image)
        elif count := int(((record.points < 0) | (record.points > (width, height))).any(axis=1).sum()):
            strays.append(record.image)
            outside += count
        total += len(record.points)
    warn("Points outside the image count at its nearest edge", strays)
    if outside > total / 10:
        problem = f"{outside} of {total} points lie outside their images ({name_some([path.name for path in strays])})"
        fault(root, f"{problem}; give them as x and y in pixels of the images as they are now.")
    if total > 1 and all((abs(record.points) <= 1).all() for record in records):
        fault(root, "All points lie between 0 and 1; give them in pixels, or for a table set data.units=fraction.")
