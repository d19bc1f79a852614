"""Masks drawn from shapes."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pycocotools import mask as coco_masks

from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.shapes import MALFORMED, Shape, ShapeLabels, check_categories, corners_of, tally
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, explained, name_some
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.masks import IGNORED, MaskLayout, MaskRecord

_FARTHEST_VERTEX = 4  # in image sides; the rasteriser's memory follows a polygon's outline
_BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)
_VOID = "__ignore__"  # LabelMe's


def from_shapes(labels: ShapeLabels, config: SegDataConfig) -> MaskLayout:
    """Each image's shapes are painted into one mask when it is loaded."""
    names, values = _classes(labels, config)
    entries = {(entry.file, entry.name): entry for entry in labels.images}
    assume("What no annotation covers is background, crowds count as their class, and small shapes cover large ones.")
    _say_what_is_drawn(labels, values)

    def decode(record: MaskRecord) -> np.ndarray:
        entry, size, shapes = entries[record.mask, record.name], upright_size(record.image, config.exif), []
        if entry.size not in (None, size):
            problem = f"{entry.file} gives {entry.name} the height and width {entry.size}, but it has {size}"
            fix = ", or try another data.exif" if entry.size == size[::-1] else ""
            raise InputError(f"{problem}; label it as it is now{fix}.")
        for number, shape in enumerate(entry.shapes, start=1):
            if shape.has_area and shape.category in values:
                where = f"{entry.file}, annotation {number if shape.id is None else shape.id} of {entry.name},"
                with explained(MALFORMED, f"{where} has no usable segmentation", "correct or remove it"):
                    runs = _run_lengths(shape, *size)
                shapes.append((shape.layer, -sum(runs[1::2]), values[shape.category], runs))
        mask = np.zeros(size, np.int32, order="F")
        for _, _, value, runs in sorted(shapes):
            span = runs[1 : len(runs) // 2 * 2]  # from its first pixel to its last
            mask.ravel(order="F")[runs[0] :][: sum(span)][np.repeat(np.arange(len(span)) % 2 == 0, span)] = value
        return np.ascontiguousarray(mask)

    splits = labels.by_split()
    records = {split: [MaskRecord(one.name, one.image, one.file) for one in images] for split, images in splits.items()}
    depends_on = (names, values, labels.categories, config.reading, config.exif, config.annotator)
    return MaskLayout(records, names, ignore=None, decode=decode, depends_on=depends_on, sources=labels.files())


def _classes(labels: ShapeLabels, config: SegDataConfig) -> tuple[list[str], dict[str, int]]:
    """The class names, and the mask value of each category that is drawn."""
    shapes = [shape for entry in labels.images for shape in entry.shapes]
    counts = Counter(shape.category for shape in shapes if shape.has_area)
    if shapes and not counts:
        found = f"The labels in {config.root} have only points or lines ({tally(Counter(s.category for s in shapes))})"
        raise InputError(f"{found}, which cover no area; label outlines or boxes, or use the counting task.")
    check_categories(config.categories, counts)
    without_area = {shape.category for shape in shapes} - counts.keys()
    known = [name for name in dict.fromkeys([*labels.categories, *sorted(counts)]) if name not in without_area]
    special = {name: 0 for name in known if _BACKGROUND.fullmatch(name)} | {_VOID: IGNORED}
    special = {name: value for name, value in special.items() if name in known and config.reading > 1}
    names = list(dict.fromkeys(["background", *(name for name in config.categories or known if name not in special)]))
    for name, value in special.items():
        assume(f"The category {name} is {'ignored' if value == IGNORED else 'the background'}.")
    spellings = Counter(name.strip().lower() for name in names)
    alike = [repr(name) for name in names if spellings[name.strip().lower()] > 1]
    warn("Classes of their own, though their names differ only in case or spaces", alike)
    values = {name: value for value, name in enumerate(names)} | special
    if others := Counter({name: count for name, count in counts.items() if name not in values}):
        assume(f"The categories that data.categories lacks are not drawn: {tally(others)}.")
    elif len(names) > 2 and not config.categories:
        assume(f"The categories are the classes: {name_some(names[1:], 8)}. data.categories chooses among them.")
    return names, values


def _say_what_is_drawn(labels: ShapeLabels, values: dict[str, int]) -> None:
    kinds: dict[str, list[tuple[str, object]]] = {"outline": [], "box": [], "none": []}
    for entry in labels.images:
        for shape in (shape for shape in entry.shapes if shape.category in values or not shape.has_area):
            kinds[_kind(shape)].append((shape.category, entry.file))
    counts = {kind: Counter(category for category, _ in found) for kind, found in kinds.items()}
    files = {kind: list(dict.fromkeys(file for _, file in found)) for kind, found in kinds.items()}
    if counts["outline"]:
        problem = f"Filled as boxes, for want of an outline of three points, are {tally(counts['box'])}"
        warn(f"{problem}; data.categories can leave a category out", files["box"])
    elif counts["box"]:
        assume("The labels are boxes, which are filled: the model learns rectangles, not the objects' outlines.")
    warn(f"Not drawn, as points, lines and empty shapes cover no area, are {tally(counts['none'])}", files["none"])


def _kind(shape: Shape) -> str:
    if shape.problem or shape.pixels or shape.run_lengths is not None or any(map(_is_area, shape.polygons)):
        return "outline"
    return "box" if shape.box and shape.box[2] and shape.box[3] else "none"


def _is_area(polygon: object) -> bool:
    """Whether it has three points. What is no list at all is left for the drawing to refuse."""
    if not isinstance(polygon, Sequence | np.ndarray):
        return True
    return len(polygon) >= (3 if len(polygon) and isinstance(polygon[0], Sequence | np.ndarray) else 6)


def _run_lengths(shape: Shape, height: int, width: int) -> list[int]:
    """Column by column, starting with the background."""
    if shape.problem:
        raise ValueError(shape.problem)
    if shape.pixels:
        encoded = coco_masks.encode(np.asfortranarray(shape.pixels((height, width)), np.uint8))
    elif (encoded := shape.run_lengths) is None:
        polygons = [np.array(polygon, np.float64).reshape(-1, 2) for polygon in shape.polygons]
        if shape.box and all(len(polygon) < 3 for polygon in polygons):
            polygons = [corners_of(shape.box)]
        if not all((abs(polygon) <= _FARTHEST_VERTEX * max(height, width)).all() for polygon in polygons):
            raise ValueError("a vertex lies far outside the image")
        if not (areas := [polygon.ravel().tolist() for polygon in polygons if len(polygon) >= 3]):
            return [height * width]
        encoded = coco_masks.merge(coco_masks.frPyObjects(areas, height, width))
    counts = encoded["counts"]
    runs = decode_runs(counts) if isinstance(counts, str | bytes) else [int(count) for count in counts]
    if list(encoded["size"]) != [height, width] or sum(runs) != height * width or min(runs) < 0:
        raise ValueError("its run lengths do not fill the image")
    return runs


def decode_runs(text: str | bytes) -> list[int]:
    """COCO's string form. pycocotools decodes it in C without checking it."""
    runs: list[int] = []
    value = shift = 0
    for character in text.encode() if isinstance(text, str) else text:
        group = character - 48
        if not 0 <= group < 64 or shift > 60:
            raise ValueError("its run lengths are damaged")
        value, shift = value | (group & 31) << shift, shift + 5
        if not group & 32:
            runs.append(value - (1 << shift if group & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
