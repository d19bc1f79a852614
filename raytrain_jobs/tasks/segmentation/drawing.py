"""Masks drawn from shapes."""

import numpy as np
from pycocotools import mask as coco_masks

from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.shapes import Shape, ShapeLabels
from raytrain_jobs.data.validation import assume
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.masks import MaskLayout, MaskRecord

_FARTHEST_VERTEX = 4  # in image sides; the rasteriser's memory follows a polygon's outline


def from_shapes(labels: ShapeLabels, config: SegDataConfig) -> MaskLayout:
    """Each image's shapes are painted into one mask when it is loaded."""
    used = sorted({shape.category for entry in labels.images for shape in entry.shapes})
    names, splits = list(dict.fromkeys(["background", *(labels.categories or used)])), labels.by_split()
    entries = {(entry.file, entry.name): entry for entry in labels.images}
    assume("What no annotation covers is background, crowds count as their class, and small shapes cover large ones.")

    def decode(record: MaskRecord) -> np.ndarray:
        entry, size, shapes = entries[record.mask, record.name], upright_size(record.image, config.exif), []
        if entry.size not in (None, size):
            problem = f"{entry.file} gives {entry.name} the height and width {entry.size}, but it has {size}"
            raise InputError(f"{problem}; label it as it is now.")
        for shape in entry.shapes:
            problem = f"{entry.file}, annotation {shape.id} of {entry.name}, has no usable segmentation"
            with explained((KeyError, TypeError, ValueError, OverflowError), problem, "correct or remove it"):
                shapes.append((_run_lengths(shape, *size), names.index(shape.category)))
        mask = np.zeros(size, np.int32, order="F")
        for runs, label in sorted(shapes, key=lambda shape: (-sum(shape[0][1::2]), shape[1])):
            mask.ravel(order="F")[np.repeat(np.arange(len(runs)) % 2 == 1, runs)] = label
        return np.ascontiguousarray(mask)

    records = {split: [MaskRecord(one.name, one.image, one.file) for one in images] for split, images in splits.items()}
    return MaskLayout(records, names, ignore=None, decode=decode, depends_on=names)


def _run_lengths(shape: Shape, height: int, width: int) -> list[int]:
    """Column by column, starting with the background."""
    if (encoded := shape.run_lengths) is None:
        if not (polygons := [np.array(polygon, np.float64).reshape(-1, 2) for polygon in shape.polygons]):
            raise ValueError("it is empty, as in an export of boxes")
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
