"""Counting's data: it reads and checks the points, settles the bins, and loads and augments samples."""

import random
from collections import Counter
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.utils import draw_keypoints

from raytrain_jobs.data.images import read_image
from raytrain_jobs.data.registry import Entry, read_data
from raytrain_jobs.data.scan import image_sizes
from raytrain_jobs.data.shapes import ShapeLabels, as_points
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.validation import fault, warn
from raytrain_jobs.engine.evaluation import checksum
from raytrain_jobs.engine.task import Batch, Samples, Suggestions
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.common.labelled_images import LabelledImageData
from raytrain_jobs.tasks.counting.config import CountAugmentConfig, CountingJob
from raytrain_jobs.tasks.counting.points import PointRecord, block_counts, points_from_shapes, resolve_bins


class CountingData(LabelledImageData[CountingJob, PointRecord]):
    """A sample has an `image`, uint8 [3, H, W], and `points`, [N, 2]. A batch adds `blocks`, [B, 1, h, w]."""

    @cached_property
    def layout(self) -> Layout[PointRecord]:
        format, found = read_data("counting", self.job, self.root, Layout, _own_record)
        format.refuse_unused(self.job.data, ["labels"] if isinstance(found, ShapeLabels) else ["labels", "categories"])
        found = points_from_shapes(found, self.job.data.categories) if isinstance(found, ShapeLabels) else found
        return Layout(found.splits if isinstance(found, Layout) else found, format=format.name)

    @cached_property
    def histogram(self) -> Tensor:
        """float64: how many blocks of the training images hold 0, 1, 2... heads."""
        seen, records = Counter({0: 0, 1: 0}), self.records("train")
        for record, size in zip(records, image_sizes(self.job.data.root, [r.image for r in records]), strict=True):
            if size:
                counts = block_counts(torch.from_numpy(record.points), tuple(size), self.job.model.reduction)
                seen.update(dict(enumerate(torch.bincount(counts.flatten().long()).tolist())))
        return torch.tensor([seen[count] for count in range(max(seen) + 1)], dtype=torch.float64)

    def resolved_job(self) -> CountingJob:
        job, train = super().resolved_job(), self.records("train")
        check_points(job.data.root, train + self.records("val"))
        if not (heads := sum(len(record.points) for record in train)):
            raise InputError(f"The training images in {job.data.root} have no labelled point; check the labels.")
        if job.data.baseline_count == "auto":
            job.data.baseline_count = round(heads / len(train), 5)
        resolve_bins(job.model, self.histogram)
        return job

    def check(self) -> None:
        super().check()
        check_points(self.job.data.root, self.splits.get("test", []))

    def statistics(self) -> list[dict[str, Any]]:
        counts = {split: [len(record.points) for record in records] for split, records in self.splits.items()}
        return [
            {"split": split, "images": len(of), "empty": of.count(0), "points": sum(of)}
            | {"least": min(of), "mean": fmean(of), "most": max(of)}
            for split, of in counts.items()
        ]

    def suggest(self) -> Suggestions:
        return super().suggest() | {
            "data.augment.scale": ([0.85, 1.25], ""),
            "data.augment.overshoot": (0.6, "shows the edges more often"),
            "model.stages": (4, ""),
            "model.decoder": ([64], ""),
            "loss.ot_weight": (0.02, ""),
            "train.ema": (0.99, ""),
        }

    def load_record(self, record: PointRecord) -> Batch:
        """All points are moved inside the image, so that no crop's edge can lose one."""
        image = read_image(record.image)
        last = torch.tensor([image.shape[2], image.shape[1]]) - 0.01
        return {"image": image, "points": torch.from_numpy(record.points).clamp(torch.zeros(2), last)}

    def checksums_of(self, split: str) -> list[int]:
        # Tools export the same points in any order.
        return [checksum(record.points[np.lexsort(record.points.T)]) for record in self.records(split)]

    def augment(self, sample: Batch) -> Batch:
        return augment(sample, self.job.data.augment)

    def scoring_samples(self, split: str) -> Samples:
        whole = super().scoring_samples(split)
        return Samples(whole.names, lambda index: whole.load(index) | {"guess": self.job.data.baseline_count})

    def collate(self, samples: list[Batch]) -> Batch:
        points, size = [sample.pop("points") for sample in samples], samples[0]["image"].shape[-2:]
        blocks = torch.stack([block_counts(of_image, size, self.job.model.reduction) for of_image in points])
        return super().collate(samples) | {"points": points, "blocks": blocks}

    def draw_sample(self, sample: Batch) -> Tensor:
        return draw_keypoints(sample["image"].contiguous(), sample["points"][None], colors="red", radius=2)


def _own_record(name: str, folder: Path, entry: Entry) -> PointRecord:
    return PointRecord(name, folder / entry["image"], as_points(entry["points"]))


def check_points(root: str, records: list[PointRecord]) -> None:
    strays, total, outside = [], 0, 0
    for record, size in zip(records, image_sizes(root, [record.image for record in records]), strict=True):
        if size is None:
            continue
        height, width = size
        if record.size not in (None, (height, width)):
            sizes = f"has the height and width {height, width}, but was labelled at {record.size}"
            fault(record.image, f"{record.image} {sizes}; label it as it is now.")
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


def augment(sample: Batch, config: CountAugmentConfig) -> Batch:
    """The original trainer's."""
    image, points, crop = sample["image"], sample["points"], config.crop
    height, width = image.shape[-2:]
    # Cutting the largest square out of a small image is the same as enlarging the image first.
    side = max(1, min(int(crop * random.uniform(*config.scale)), height, width))
    reach = round(config.overshoot * side)
    top, left = (min(max(random.randint(-reach, room + reach), 0), room) for room in (height - side, width - side))
    image = v2.functional.resized_crop(image, top, left, side, side, [crop, crop], v2.InterpolationMode.BICUBIC)
    points = points - torch.tensor([left, top])
    points = points[((points >= 0) & (points < side)).all(dim=1)] * (crop / side)

    if random.random() < config.flip:
        image, points = image.flip(-1), torch.stack([crop - points[:, 0], points[:, 1]], dim=1)
    if random.random() < config.color_jitter_probability and (strength := config.color_jitter):
        image = v2.ColorJitter(strength, strength, strength)(image)
    if random.random() < config.blur_probability:
        image = v2.GaussianBlur(5, (0.1, 5.0))(image)
    if random.random() < config.noise_probability:
        draws = torch.rand(image.shape)
        image = image.masked_fill(draws < config.noise, 255).masked_fill(draws >= 1 - config.noise, 0)
    return {"image": image, "points": points}
