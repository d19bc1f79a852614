"""Checks a data set before training, and loads its samples."""

import zlib
from collections import Counter
from typing import Any

import numpy as np
import torch

from raytrain_jobs.engine.findings import checking, fault, warn
from raytrain_jobs.engine.task import Batch
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation.classes import STRAY, classes_of, resolve_classes, stray_fault
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.masks import COLOUR_TABLES, count_values, palette_colours
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.images import read_image, upright_size
from raytrain_jobs.vision.scan import scan

Pixels = list[Counter[int]]
"""For each record, the pixels of each value or class."""


def scan_masks(config: Data, layout: Layout, records: list[Record]) -> tuple[Pixels, list[int]]:
    """With a checksum of each mask."""

    def measure(record: Record) -> list[Any]:
        values = _values(record, layout, upright_size(record.image))
        counts, is_plain = count_values(values), layout.decode is Layout.decode
        colours = palette_colours(record.mask, [value for value, _ in counts]) if is_plain else []
        return [counts, colours, zlib.crc32(np.ascontiguousarray(values, np.int32).data)]

    scope = (config.root, layout.format, layout.depends_on)
    found = [
        one or [[], [], 0]
        for one in scan("Reading masks", scope, records, measure, lambda record: [record.mask, record.image])
    ]
    _check_palettes(records, [colours for _, colours, _ in found])
    return [Counter(dict(counts)) for counts, _, _ in found], [checksum for _, _, checksum in found]


def _check_palettes(records: list[Record], palettes: list[list[list[int]]]) -> None:
    """GIF writers and PNG optimisers renumber a palette, which leaves the picture and changes the classes."""
    uses = Counter((index, colour) for palette in palettes for index, colour in palette)
    index_of = {colour: index for (index, colour), _ in reversed(uses.most_common())}
    if len(uses) == len({index for index, _ in uses}):  # one palette, even if it has a colour twice
        return
    for record, palette in zip(records, palettes, strict=True):
        if moved := [(index, colour) for index, colour in palette if index_of[colour] != index]:
            fault(
                record.mask,
                f"{record.mask} has the colour #{moved[0][1]:06x} at palette index {moved[0][0]}, and other masks at "
                f"{index_of[moved[0][1]]}; save all with one palette, or list the colours in {COLOUR_TABLES[0]}.",
            )


def resolve_data(
    config: Data, layout: Layout, train: list[Record], val: list[Record], values: Pixels
) -> dict[str, Pixels]:
    """Settles the classes, checks every mask against them, and returns the pixels of each class.

    `values` are those of `train` and then `val`.
    """
    if not any(values):
        raise InputError(f"No mask in {config.root} can be used.")
    pixels, files = Counter[int](), Counter[int]()
    for counts in values:
        pixels.update(counts)
        files.update(counts.keys())
    resolve_classes(config, layout, pixels, files)
    classes = count_classes(config, layout, train + val, values)
    by_split = {"train": classes[: len(train)], "val": classes[len(train) :]}
    trained, validated = (
        {index for counts in of_split for index in counts if index >= 0} for of_split in by_split.values()
    )
    if len(trained) < 2 and all(values):
        raise InputError(
            f"Apart from data.ignore ({config.ignore}), the training masks in {config.root} hold the classes "
            f"[{name_some(sorted(trained))}], and two are needed; check them, data.ignore and data.mask_values."
        )
    if not validated and all(values):
        raise InputError(f"Every pixel of the val masks is data.ignore ({config.ignore}); check that key.")
    warn(
        "Classes with no pixels in the training masks",
        [name for index, name in enumerate(config.class_names) if index not in trained],
    )
    return by_split


def count_classes(config: Data, layout: Layout, records: list[Record], values: Pixels) -> Pixels:
    present = sorted(set().union(*values))
    meaning = dict(zip(present, classes_of(np.array(present, np.int64), config, layout).tolist(), strict=True))
    classes = []
    for record, counts in zip(records, values, strict=True):
        with checking(record.mask):
            _refuse_jpeg(record, config)
            if strays := [value for value in counts if meaning[value] == STRAY]:
                fault(record.mask, stray_fault(record.mask, strays, config, layout))
        classes.append(Counter[int]())
        for value, count in counts.items():
            classes[-1][meaning[value]] += count
    return classes


def class_table(names: list[str], by_split: dict[str, Pixels]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"class": name} for name in names]
    for split, masks in by_split.items():
        pixels, images = Counter[int](), Counter[int]()
        for counts in masks:
            pixels.update(counts)
            images.update(counts.keys())
        for index, row in enumerate(rows):
            row |= {
                f"{split} images": images[index],
                f"{split} pixels %": round(100 * pixels[index] / max(1, pixels.total()), 3),
            }
    return rows


def _refuse_jpeg(record: Record, config: Data) -> None:
    if record.mask.suffix.lower() in (".jpg", ".jpeg") and config.mask_values != "binary":
        raise InputError(f"{record.mask} is a JPEG, whose compression invents labels; export the masks as PNG.")


def _values(record: Record, layout: Layout, size: tuple[int, ...]) -> np.ndarray:
    values = layout.decode(record)
    if values.shape != size:
        raise InputError(
            f"{record.mask} is {values.shape[1]} x {values.shape[0]}, but {record.image.name} is {size[1]} x {size[0]} "
            "(after any EXIF rotation); make them the same size."
        )
    return values


def load_record(record: Record, layout: Layout, config: Data) -> Batch:
    """image: uint8 [3, H, W]. mask: int16 [H, W]."""
    _refuse_jpeg(record, config)
    image = read_image(record.image)
    values = _values(record, layout, tuple(image.shape[1:]))
    classes = classes_of(values, config, layout)
    if classes.min() == STRAY:
        raise InputError(stray_fault(record.mask, np.unique(values[classes == STRAY]).tolist(), config, layout))
    return {"image": image, "mask": torch.from_numpy(classes.astype(np.int16))}
