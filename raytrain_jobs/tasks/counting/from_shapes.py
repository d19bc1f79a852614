"""Points taken from shapes."""

from collections import Counter

import numpy as np

from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points, extent, tally
from raytrain_jobs.data.validation import assume, checking, warn
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.points import PointLayout, PointRecord, Splits, choose_categories

_MEANINGS = {
    "points": "Only points count",
    "keypoints": "Every labelled keypoint counts",
    "objects": "Each annotation is one point: its first labelled keypoint, or else the centre of its box",
    "centres": "Each box or outline is one point, at its centre",
}


def points_from_shapes(labels: ShapeLabels, config: CountDataConfig) -> PointLayout:
    """Of all categories, or of those that `data.categories` names."""
    shapes = [shape for entry in labels.images for shape in entry.shapes]
    counted = _what_counts(labels, shapes, config) if config.counted == "auto" else config.counted
    splits, counts, unused, files = Splits(), Counter[str](), Counter[str](), {}
    for split, images in labels.by_split().items():
        for entry in images:
            with checking(entry.file, sample=entry.image):
                chosen, names = [as_points([])], list[str]()
                for shape in entry.shapes:
                    points = _points(shape, entry, counted) if _is_wanted(shape, config) else as_points([])
                    if points is None:
                        unused[shape.category] += 1
                        files[entry.file] = True
                        continue
                    counts[shape.category] += len(points) if _is_wanted(shape, config) else len(_marks(shape))
                    chosen.append(points)
                    names += [shape.category] * len(points) if config.by_category else []
                record = PointRecord(entry.name, entry.image, np.concatenate(chosen), entry.size, entry.file, (*names,))
                splits.setdefault(split, []).append(record)
    if unused and not counts.total():
        problem = f"data.counted is {counted}, and the labels have only other shapes: {tally(unused)}"
        raise InputError(f"{problem}; set it to objects, or label points.")
    choose_categories(counts, config)
    if counted != "points":
        keypoints = sum(len(_marks(shape)) for shape in shapes if shape.is_pose and _is_wanted(shape, config))
        has_more = counted != "keypoints" and keypoints > sum(shape.is_pose for shape in shapes)
        more = f"; with data.counted=keypoints, all {keypoints} keypoints count." if has_more else " (data.counted)."
        assume(_MEANINGS[counted] + more)
    fix = "; data.counted=objects counts each that has a point or an area" if counted != "objects" else ""
    warn(f"{_MEANINGS[counted]}, which leaves out the shapes of {tally(unused)}{fix}", list(files))
    has_choice = counted != "centres" and any(shape.is_pose or shape.points is None for shape in shapes)
    return PointLayout(splits, {"data.counted": counted} if has_choice else {}, sources=labels.files())


def _is_wanted(shape: Shape, config: CountDataConfig) -> bool:
    return config.categories is None or shape.category in config.categories


def _marks(shape: Shape) -> np.ndarray:
    return np.zeros((1, 2)) if shape.points is None else shape.points


def _what_counts(labels: ShapeLabels, shapes: list[Shape], config: CountDataConfig) -> str:
    if labels.groups_points:
        assume("The annotations have differing numbers of keypoints, so those are objects and not the joints of one.")
        return "keypoints"
    dotted = {shape.category for shape in shapes if shape.points is not None and not shape.is_pose}
    if dotted and not labels.counts_boxes and dotted >= {*(config.categories or [])}:
        return "points"
    return "objects" if any(shape.points is not None for shape in shapes) else "centres"


def _points(shape: Shape, entry: LabelledImage, counted: str) -> np.ndarray | None:
    """None for a shape that does not count."""
    if shape.points is not None and counted != "centres":
        if not shape.is_pose or counted == "keypoints":
            return shape.points
        if len(shape.points) and counted == "objects":
            return shape.points[:1]
    if counted in ("points", "keypoints") or not shape.has_area:
        return None
    with explained(MALFORMED, f"{entry.file} has a box for {entry.name} that is not four numbers", "mend it"):
        if shape.problem:
            raise ValueError(shape.problem)
        if not (box := shape.box) and shape.pixels and entry.size:
            if not len(covered := np.argwhere(shape.pixels(entry.size))):
                return None
            box = extent(covered[:, ::-1] + 0.5)
        box = box or extent(np.concatenate([np.ravel(polygon) for polygon in shape.polygons]))
        return as_points([np.add(box[:2], np.divide(box[2:], 2))])
