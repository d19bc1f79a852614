"""Segmentation's data: it reads and checks the masks, settles the classes, and loads and augments samples."""

import math
import random
import zlib
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import v2

from raytrain_jobs.data.images import read_image, upright_size
from raytrain_jobs.data.registry import Entry, read_data
from raytrain_jobs.data.scan import scan
from raytrain_jobs.data.shapes import ShapeLabels
from raytrain_jobs.data.validation import checking, fault, warn
from raytrain_jobs.engine.task import Batch, Suggestions
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.common.labelled_images import LabelledImageData
from raytrain_jobs.tasks.segmentation import masks
from raytrain_jobs.tasks.segmentation.classes import STRAY, classes_of, resolve_classes, stray_fault
from raytrain_jobs.tasks.segmentation.config import SegAugmentConfig, SegDataConfig, SegmentationJob
from raytrain_jobs.tasks.segmentation.drawing import from_shapes
from raytrain_jobs.tasks.segmentation.masks import COLOUR_TABLES, IGNORED, MaskLayout, MaskRecord, overlay
from raytrain_jobs.tasks.segmentation.model import check_options

Pixels = list[Counter[int]]
"""For each record, the pixels of each value or class."""
_Box = tuple[int, int, int, int]
_PADDING_GREY = 116


class SegmentationData(LabelledImageData[SegmentationJob, MaskRecord]):
    """A sample has an `image`, uint8 [3, H, W], and a `mask` of classes, int16 [H, W], with -1 for ignored pixels."""

    settled_keys = ("data.classes", "data.ignore", "data.mask_values")

    @cached_property
    def layout(self) -> MaskLayout:
        format, found = read_data("segmentation", self.job, self.root, MaskLayout, _own_record)
        found = from_shapes(found, self.job.data) if isinstance(found, ShapeLabels) else found
        layout = found if isinstance(found, MaskLayout) else MaskLayout(found)
        has_colours = format.name in ("folders", "voc") and layout.depends_on
        format.refuse_unused(self.job.data, ["labels"] if has_colours else ["labels", "unknown_colors"])
        return replace(layout, format=format.name)

    @cached_property
    def _scan(self) -> tuple[Pixels, list[int]]:
        return scan_masks(self.job.data, self.layout, self.records("train") + self.records("val"))

    def checksums_of(self, split: str) -> list[int]:
        checksums, train_count = self._scan[1], len(self.records("train"))
        return checksums[:train_count] if split == "train" else checksums[train_count:]

    def resolved_job(self) -> SegmentationJob:
        if self.job.model.options and not self.job.model.factory:
            check_options(self.job.model)
        job, values = super().resolved_job(), self._scan[0]
        if not any(values):
            raise InputError(f"No mask in {job.data.root} can be used.")
        resolve_classes(job.data, self.layout, *_totals(values))
        with checking(self.root):
            self._check_classes(job.data)
        weights, count = job.loss.class_weights, len(job.data.class_names)
        if weights is not None and (len(weights) != count or not any(weights)):
            fault(self.root, f"loss.class_weights is {weights}; give one for each of the {count} classes, not all 0.")
        return job

    def _class_pixels(self, config: SegDataConfig) -> dict[str, Pixels]:
        train, val = self.records("train"), self.records("val")
        classes = count_classes(config, self.layout, train + val, self._scan[0])
        return {"train": classes[: len(train)], "val": classes[len(train) :]}

    def _check_classes(self, config: SegDataConfig) -> None:
        by_split = self._class_pixels(config).values()
        trained, validated = ({index for counts in of for index in counts if index >= 0} for of in by_split)
        if len(trained) < 2 and all(self._scan[0]):
            raise InputError(
                f"Apart from data.ignore ({config.ignore}), the training masks in {config.root} hold the classes "
                f"[{name_some(sorted(trained))}], and two are needed; check them, data.ignore and data.mask_values."
            )
        if not validated and all(self._scan[0]):
            raise InputError(f"Every pixel of the val masks is data.ignore ({config.ignore}); check that key.")
        absent = [name for index, name in enumerate(config.class_names) if index not in trained]
        warn("Classes with no pixels in the training masks", absent)

    def check(self) -> None:
        super().check()
        config, test = self.job.data, self.splits.get("test", [])
        values, _ = scan_masks(config, self.layout, test)
        if isinstance(config.classes, list) and config.mask_values != "auto":
            count_classes(config, self.layout, test, values)

    def statistics(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{"class": name} for name in self.job.data.class_names]
        for split, by_mask in self._class_pixels(self.job.data).items():
            pixels, images = _totals(by_mask)
            for index, row in enumerate(rows):
                share = round(100 * pixels[index] / max(1, pixels.total()), 3)
                row |= {f"{split} images": images[index], f"{split} pixels %": share}
        return rows

    def suggest(self) -> Suggestions:
        return super().suggest() | {
            "data.augment.method": ("scale_crop", ""),
            "model.architecture": ("fpn", "or deeplabv3, unet, segformer..."),
        }

    def load_record(self, record: MaskRecord) -> Batch:
        config, layout = self.job.data, self.layout
        _refuse_jpeg(record, config)
        image = read_image(record.image)
        values = _values(record, layout, tuple(image.shape[1:]))
        classes = classes_of(values, config, layout)
        if classes.min() == STRAY:
            raise InputError(stray_fault(record.mask, np.unique(values[classes == STRAY]).tolist(), config, layout))
        return {"image": image, "mask": torch.from_numpy(classes.astype(np.int16))}

    def augment(self, sample: Batch) -> Batch:
        return augment(sample, self.job.data.augment)

    def draw_sample(self, sample: Batch) -> Tensor:
        return torch.cat([sample["image"], overlay(sample["image"], sample["mask"], len(self.job.data.class_names))], 2)


def _own_record(name: str, folder: Path, entry: Entry) -> MaskRecord:
    return MaskRecord(name, folder / entry["image"], folder / entry["mask"])


def _totals(by_mask: Pixels) -> tuple[Counter[int], Counter[int]]:
    """How many pixels, and how many masks, have each value."""
    pixels, files = Counter[int](), Counter[int]()
    for counts in by_mask:
        pixels.update(counts)
        files.update(counts.keys())
    return pixels, files


def scan_masks(config: SegDataConfig, layout: MaskLayout, records: list[MaskRecord]) -> tuple[Pixels, list[int]]:
    """With a checksum of each mask."""

    def measure(record: MaskRecord) -> list[Any]:
        values = _values(record, layout, upright_size(record.image))
        counts, is_plain = masks.count_values(values), layout.decode is MaskLayout.decode
        colours = masks.palette_colours(record.mask, [value for value, _ in counts]) if is_plain else []
        return [counts, colours, zlib.crc32(np.ascontiguousarray(values, np.int32).data)]

    scope = (config.root, layout.format, layout.depends_on)
    measured = scan("Reading masks", scope, records, measure, lambda record: [record.mask, record.image])
    found = [one or [[], [], 0] for one in measured]
    _check_palettes(records, [colours for _, colours, _ in found])
    return [Counter(dict(counts)) for counts, _, _ in found], [checksum for _, _, checksum in found]


def _check_palettes(records: list[MaskRecord], palettes: list[list[list[int]]]) -> None:
    """GIF writers and PNG optimisers renumber a palette, which leaves the picture and changes the classes."""
    uses = Counter((index, colour) for palette in palettes for index, colour in palette)
    index_of = {colour: index for (index, colour), _ in reversed(uses.most_common())}
    if len(uses) == len({index for index, _ in uses}):  # one palette, even if it has a colour twice
        return
    for record, palette in zip(records, palettes, strict=True):
        if moved := [(index, colour) for index, colour in palette if index_of[colour] != index]:
            (index, colour), fix = moved[0], f"save all with one palette, or list the colours in {COLOUR_TABLES[0]}"
            problem = f"has the colour #{colour:06x} at palette index {index}, and other masks at {index_of[colour]}"
            fault(record.mask, f"{record.mask} {problem}; {fix}.")


def count_classes(config: SegDataConfig, layout: MaskLayout, records: list[MaskRecord], values: Pixels) -> Pixels:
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


def _refuse_jpeg(record: MaskRecord, config: SegDataConfig) -> None:
    if record.mask.suffix.lower() in (".jpg", ".jpeg") and config.mask_values != "binary":
        raise InputError(f"{record.mask} is a JPEG, whose compression invents labels; export the masks as PNG.")


def _values(record: MaskRecord, layout: MaskLayout, size: tuple[int, ...]) -> np.ndarray:
    values = layout.decode(record)
    if values.shape != size:
        raise InputError(
            f"{record.mask} is {values.shape[1]} x {values.shape[0]}, but {record.image.name} is {size[1]} x {size[0]} "
            "(after any EXIF rotation); make them the same size."
        )
    return values


def augment(sample: Batch, config: SegAugmentConfig) -> Batch:
    """The original trainer's. Images resize bilinearly, and masks by nearest neighbour."""
    image, mask, crop = sample["image"], sample["mask"], config.crop
    scale, aspect = cast(list[float], config.scale), cast(list[float], config.aspect)
    if config.method == "resized_crop":
        box, size = transforms.RandomResizedCrop.get_params(image, scale, aspect), [crop, crop]
    else:
        box, size = _zoomed_box(image, crop, scale, aspect)
    image = v2.functional.resized_crop(image, *box, size)
    mask = v2.functional.resized_crop(mask[None], *box, size, v2.InterpolationMode.NEAREST_EXACT)[0]
    if strength := config.color_jitter:
        image = v2.ColorJitter(strength, strength, strength)(image)
    if size != [crop, crop]:
        top, left = (random.randint(0, crop - side) for side in size)
        padding = (left, crop - size[1] - left, top, crop - size[0] - top)
        image, mask = F.pad(image, padding, value=_PADDING_GREY), F.pad(mask, padding, value=IGNORED)
    if random.random() < config.flip:
        image, mask = image.flip(-1), mask.flip(-1)
    return {"image": image, "mask": mask}


def _zoomed_box(image: Tensor, crop: int, scale: list[float], aspect: list[float]) -> tuple[_Box, list[int]]:
    """What a crop of the zoomed image would show, and its size there. Only that part need be resized."""
    zoom = random.uniform(*scale)
    stretch = math.exp(random.uniform(*map(math.log, aspect)) / 2)
    starts, extents, size = [], [], []
    for side, factor in zip(image.shape[-2:], (zoom * stretch, zoom / stretch), strict=True):
        extents.append(min(side, max(1, round(crop / factor))))
        starts.append(random.randint(0, side - extents[-1]))
        size.append(min(crop, max(1, round(side * factor))))
    return (starts[0], starts[1], extents[0], extents[1]), size
