"""From a folder to checked points."""

from collections.abc import Sequence
from pathlib import Path

from raytrain_jobs.data.registry import Entry, read_data
from raytrain_jobs.data.shapes import ShapeLabels, as_points
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.validation import fault, warn
from raytrain_jobs.errors import name_some
from raytrain_jobs.tasks.counting.config import CountDataConfig, CountingJob
from raytrain_jobs.tasks.counting.points import PointRecord, points_from_shapes


def read_points(job: CountingJob, root: Path) -> Layout[PointRecord]:
    format, found = read_data("counting", job, root, Layout, _own_record)
    format.refuse_unused(job.data, ["labels"] if isinstance(found, ShapeLabels) else ["labels", "categories"])
    found = points_from_shapes(found, job.data.categories) if isinstance(found, ShapeLabels) else found
    return Layout(found.splits if isinstance(found, Layout) else found, format=format.name)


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
            problem = f"has the height and width {height, width}, but was labelled at {record.size}"
            fault(record.image, f"{record.image} {problem}; label it as it is now.", sample=record.image)
        elif count := int(((record.points < 0) | (record.points > (width, height))).any(axis=1).sum()):
            strays.append(record.image)
            outside += count
        total += len(record.points)
    warn("Points outside the image count at its nearest edge", strays)
    if outside > total / 10:
        problem = f"{outside} of {total} points lie outside their images ({name_some([path.name for path in strays])})"
        fault(root, f"{problem}; give them as x and y in pixels of the images as they are now.")
    if total > 1 and all((abs(record.points) <= 1).all() for record in records):
        fault(root, "All points lie between 0 and 1; give them in pixels, not as shares of the image.")
