"""COCO's polygons and run lengths, painted into one mask an image."""

from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from raytrain_jobs.engine.findings import assume
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.coco import read_coco
from raytrain_jobs.vision.images import upright_size

_FARTHEST_VERTEX = 4  # in image sides; the rasteriser's memory follows a polygon's outline


def read(root: Path, config: Data) -> Layout | None:
    if (coco := read_coco(root, config.labels, {"segmentation"}, "instances")) is None:
        return None
    names = list(dict.fromkeys(["background", *coco.categories]))
    entries = {(entry.file, entry.name): entry for images in coco.splits.values() for entry in images}
    assume("What no annotation covers is background, crowds count as their class, and small shapes cover large ones.")

    def decode(record: Record) -> np.ndarray:
        entry = entries[record.mask, record.name]
        size = upright_size(entry.image)
        if entry.size not in (None, size):
            raise InputError(
                f"{entry.file} gives {entry.name} the height and width {entry.size}, but it has {size}; "
                "label it as it is now."
            )
        shapes = []
        for annotation in entry.annotations:
            try:
                shapes.append((_encoded(annotation.get("segmentation"), *size), names.index(annotation["category"])))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise InputError(
                    f"{entry.file}, annotation {annotation.get('id')} of {entry.name}, has no usable segmentation "
                    f"({error}); correct or remove it."
                ) from error
        mask = np.zeros(size, np.int32, order="F")
        for runs, label in sorted(shapes, key=lambda shape: (-sum(shape[0][1::2]), shape[1])):
            mask.ravel(order="F")[np.repeat(np.arange(len(runs)) % 2 == 1, runs)] = label
        return np.ascontiguousarray(mask)

    splits = {
        split: [Record(entry.name, entry.image, entry.file) for entry in images]
        for split, images in coco.splits.items()
    }
    return Layout(splits, names, ignore=None, decode=decode, depends_on=names)


def _encoded(segmentation: Any, height: int, width: int) -> list[int]:
    """Run lengths, column by column, starting with the background."""
    if not segmentation:
        raise ValueError("it is empty, as in an export of boxes")
    if isinstance(segmentation, list):
        polygons = [np.array(polygon, np.float64).reshape(-1, 2) for polygon in segmentation]
        if not all((abs(polygon) <= _FARTHEST_VERTEX * max(height, width)).all() for polygon in polygons):
            raise ValueError("a vertex lies far outside the image")
        areas = [polygon.ravel().tolist() for polygon in polygons if len(polygon) >= 3]
        if not areas:
            return [height * width]
        segmentation = coco_masks.merge(coco_masks.frPyObjects(areas, height, width))
    counts = segmentation["counts"]
    runs = decode_runs(counts) if isinstance(counts, str | bytes) else [int(count) for count in counts]
    if list(segmentation["size"]) != [height, width] or sum(runs) != height * width or min(runs) < 0:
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
