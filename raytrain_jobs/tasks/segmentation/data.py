"""Segmentation's data: it reads and checks the masks, settles the classes, and loads and augments samples."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_jobs.data.bands import as_picture
from raytrain_jobs.data.images import Header
from raytrain_jobs.data.scan import sample_key
from raytrain_jobs.data.validation import checking, collecting, fault, warn
from raytrain_jobs.engine.task import Batch, ChoosesRecipe, Suggestions
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.models.backbones import is_plain_vit
from raytrain_jobs.tasks.common.labelled_images import LabelledImageData, listing_checksum
from raytrain_jobs.tasks.segmentation.augmentation import augment
from raytrain_jobs.tasks.segmentation.classes import STRAY, Pixels, classes_of, resolve_classes, stray_fault, totals
from raytrain_jobs.tasks.segmentation.config import SegDataConfig, SegmentationJob
from raytrain_jobs.tasks.segmentation.masks import IGNORED, MaskLayout, MaskRecord, overlay
from raytrain_jobs.tasks.segmentation.model import check_options
from raytrain_jobs.tasks.segmentation.reading import ScannedMasks, mask_values, read_masks, scan_masks
from raytrain_jobs.tasks.segmentation.recipes import choose_recipe, profile_labels

_MOST_IGNORED_SHARE = 0.5
_MASKS_PROFILED = 24


class SegmentationData(LabelledImageData[SegmentationJob, MaskRecord], ChoosesRecipe):
    """A sample has an `image`, [C, H, W], and a `mask` of classes, int16 [H, W], with -1 for ignored pixels."""

    layout: MaskLayout
    choosing_keys = "data.format, data.images, data.masks and data.labels"
    settled_keys = ("data.classes", "data.ignore", "data.mask_values", *LabelledImageData.settled_keys)

    def read_layout(self) -> MaskLayout:
        return read_masks(self.job, self.root)

    def files_of(self, record: MaskRecord) -> list[Path]:
        return [record.image, record.mask, *record.more]

    @cached_property
    def _scan(self) -> ScannedMasks:
        return scan_masks(self.job.data, self.layout, self.checked("train", "val"))

    @cached_property
    def headers(self) -> list[Header | None]:
        return self._scan.headers

    def scan_labels(self, records: list[MaskRecord]) -> None:
        scan_masks(self.job.data, self.layout, records)

    def checksums_of(self, split: str) -> list[int]:
        if self.job.data.stream:
            return [listing_checksum(self.files_of(record)[1:]) for record in self.records(split)]
        checksums, train_count = self._scan.checksums, len(self.records("train"))
        return checksums[:train_count] if split == "train" else checksums[train_count:]

    def resolved_job(self) -> SegmentationJob:
        if self.job.model.options and not self.job.model.factory:
            check_options(self.job.model)
        config = self.job.data
        is_open = config.classes == "auto" and config.mask_values in ("auto", "index") and not self.layout.class_names
        if self.is_sampled and is_open:
            fix = "list them in data.classes, or let `init` write the job with data.stream=true"
            raise InputError(f"data.stream is true, and a sample of the masks may miss a class; {fix}.")
        job, values = super().resolved_job(), self._scan.values
        if not any(values):
            raise InputError(f"No mask in {job.data.root} can be used.")
        resolve_classes(job.data, self.layout, self.checked("train", "val"), values)
        with checking(self.root):
            self._check_classes(job.data)
        weights, count = job.loss.class_weights, len(job.data.class_names)
        if weights is not None and (len(weights) != count or not any(weights)):
            fault(self.root, f"loss.class_weights is {weights}; give one for each of the {count} classes, not all 0.")
        return job

    def _class_pixels(self, config: SegDataConfig) -> dict[str, Pixels]:
        train, val = self.checked("train"), self.checked("val")
        classes = count_classes(config, self.layout, train + val, self._scan.values)
        return {"train": classes[: len(train)], "val": classes[len(train) :]}

    def training_classes(self) -> list[list[int]]:
        return [[index for index in counts if index >= 0] for counts in self._class_pixels(self.job.data)["train"]]

    def _check_classes(self, config: SegDataConfig) -> None:
        by_split = self._class_pixels(config).values()
        if self.is_sampled:  # it may well miss what is rare
            return
        trained, validated = ({index for counts in of for index in counts if index >= 0} for of in by_split)
        if len(trained) < 2 and all(self._scan.values):
            raise InputError(
                f"Apart from data.ignore ({config.ignore}), the training masks in {config.root} hold the classes "
                f"[{name_some(sorted(trained))}], and two are needed; check them, data.ignore and data.mask_values "
                "(nonzero makes all but 0 one class)."
            )
        if not validated and all(self._scan.values):
            raise InputError(f"Every pixel of the val masks is data.ignore ({config.ignore}); check that key.")
        absent = [name for index, name in enumerate(config.class_names) if index not in trained]
        warn("Classes with no pixels in the training masks", absent)
        pixels = totals(next(iter(by_split)))[0]
        if (share := pixels[IGNORED] / max(1, pixels.total())) > _MOST_IGNORED_SHARE:
            fix = "if the masks have classes of your own, set data.classes and data.ignore"
            warn(f"{share:.0%} of the training pixels are ignored ({fix})", [self.root])

    def check(self) -> None:
        super().check()
        config, test = self.job.data, self.checked(*self.splits.keys() & {"test"})
        values = scan_masks(config, self.layout, test).values
        if isinstance(config.classes, list) and config.mask_values != "auto":
            count_classes(config, self.layout, test, values)

    def statistics(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{"class": name} for name in self.job.data.class_names]
        for split, by_mask in self._class_pixels(self.job.data).items():
            pixels, images = totals(by_mask)
            for index, row in enumerate(rows):
                share = round(100 * pixels[index] / max(1, pixels.total()), 3)
                row |= {f"{split} images": images[index], f"{split} pixels %": share}
        return rows

    def suggest(self) -> Suggestions:
        chosen, model = self.layout.chosen_masks, self.job.model
        is_on_vit = "backbone" in model.model_fields_set and is_plain_vit(model.backbone)
        return super().suggest() | {
            **({"data.masks": (chosen, "the folder has other masks too")} if chosen else {}),
            "data.augment.method": ("scale_crop", ""),
            "model.architecture": ("conv", "or linear") if is_on_vit else ("fpn", "or deeplabv3, unet, segformer..."),
        }

    def choose_recipe(self, given: Collection[str]) -> Suggestions:
        records = self.checked("train")

        def masks() -> Iterator[Tensor]:
            for record in records[:: -(-len(records) // _MASKS_PROFILED)]:
                with suppress(InputError):
                    yield self.load_record(record)["mask"]

        with collecting():  # resolving has named the faults
            pixels = totals(self._class_pixels(self.job.data)["train"])[0]
        names = self.job.data.class_names
        labels = profile_labels(masks(), [pixels[index] for index in range(len(names))], names, len(records))
        return choose_recipe(self.job, labels, given) if labels else {}

    def load_record(self, record: MaskRecord) -> Batch:
        config, layout = self.job.data, self.layout
        _refuse_jpeg(record, config)
        image = self.read_pixels(record)
        values = mask_values(record, layout, config, tuple(image.shape[1:]))
        classes = classes_of(values, config, layout)
        if classes.min() == STRAY:
            raise InputError(stray_fault(record.mask, np.unique(values[classes == STRAY]).tolist(), config, layout))
        return {"image": image, "mask": torch.from_numpy(classes.astype(np.int16))}

    def augment(self, sample: Batch) -> Batch:
        return augment(sample, self.job.data.augment)

    def draw_sample(self, sample: Batch) -> Tensor:
        return torch.cat(
            [as_picture(sample["image"]), overlay(sample["image"], sample["mask"], len(self.job.data.class_names))], 2
        )


def count_classes(config: SegDataConfig, layout: MaskLayout, records: list[MaskRecord], values: Pixels) -> Pixels:
    present = sorted(set().union(*values))
    meaning = dict(zip(present, classes_of(np.array(present, np.int64), config, layout).tolist(), strict=True))
    classes = []
    for record, counts in zip(records, values, strict=True):
        with checking(record.mask, sample := sample_key(record.image, record.page)):
            _refuse_jpeg(record, config)
            if strays := [value for value in counts if meaning[value] == STRAY]:
                fault(record.mask, stray_fault(record.mask, strays, config, layout), sample)
        classes.append(Counter[int]())
        for value, count in counts.items():
            classes[-1][meaning[value]] += count
    return classes


def _refuse_jpeg(record: MaskRecord, config: SegDataConfig) -> None:
    if record.mask.suffix.lower() in (".jpg", ".jpeg") and config.mask_values != "binary":
        fix = "export the masks as PNG, or for one class set data.mask_values=binary"
        raise InputError(f"{record.mask} is a JPEG, whose compression invents labels; {fix}.")
