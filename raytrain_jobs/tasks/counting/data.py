"""Counting's data: it reads and checks the points, settles the bins, and loads and augments samples."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.utils import draw_keypoints

from raytrain_jobs.data.bands import as_picture, jitter
from raytrain_jobs.data.scan import image_sizes
from raytrain_jobs.engine.evaluation import checksum
from raytrain_jobs.engine.task import Batch, Samples, Suggestions
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.common.labelled_images import LabelledImageData
from raytrain_jobs.tasks.counting.config import CountAugmentConfig, CountingJob
from raytrain_jobs.tasks.counting.points import PointLayout, PointRecord, block_counts, resolve_bins
from raytrain_jobs.tasks.counting.reading import check_points, read_points


class CountingData(LabelledImageData[CountingJob, PointRecord]):
    """A sample has an `image`, [C, H, W], and `points`, [N, 2]. A batch adds `blocks`, [B, 1, h, w]."""

    layout: PointLayout

    def read_layout(self) -> PointLayout:
        if self.job.data.pages == "slices":
            raise InputError("data.pages is slices, but points have no page; save the slices as files of their own.")
        return read_points(self.job, self.root)

    @cached_property
    def histogram(self) -> Tensor:
        """float64: how many blocks of the training images hold 0, 1, 2... heads."""
        seen, records = Counter({0: 0, 1: 0}), self.records("train")
        for record, size in zip(records, self._sizes(records), strict=True):
            if size:
                counts = block_counts(torch.from_numpy(record.points), tuple(size), self.job.model.reduction)
                seen.update(dict(enumerate(torch.bincount(counts.flatten().long()).tolist())))
        return torch.tensor([seen[count] for count in range(max(seen) + 1)], dtype=torch.float64)

    def resolved_job(self) -> CountingJob:
        job, train = super().resolved_job(), self.records("train")
        sizes = [header.size(job.data.exif) if header else None for header in self.headers]
        check_points(job.data, train + self.records("val"), sizes)
        if not (heads := sum(len(record.points) for record in train)):
            raise InputError(f"The training images in {job.data.root} have no labelled point; check the labels.")
        if job.data.baseline_count == "auto":
            job.data.baseline_count = round(heads / len(train), 5)
        resolve_bins(job.model, self.histogram)
        return job

    def check(self) -> None:
        super().check()
        test = self.splits.get("test", [])
        check_points(self.job.data, test, self._sizes(test))

    def _sizes(self, records: list[PointRecord]) -> list[Sequence[int] | None]:
        return image_sizes(self.job.data.root, [record.image for record in records], self.job.data.exif)

    def statistics(self) -> list[dict[str, Any]]:
        counts = {split: [len(record.points) for record in records] for split, records in self.splits.items()}
        return [
            {"split": split, "images": len(of), "empty": of.count(0), "points": sum(of)}
            | {"least": min(of), "mean": fmean(of), "most": max(of)}
            for split, of in counts.items()
        ]

    def suggest(self) -> Suggestions:
        return super().suggest() | {
            **{key: (value, "another reading is plausible") for key, value in self.layout.choices.items()},
            "data.augment.scale": ([0.85, 1.25], ""),
            "data.augment.overshoot": (0.6, "shows the edges more often"),
            "model.stages": (4, ""),
            "model.decoder": ([64], ""),
            "loss.ot_weight": (0.02, ""),
            "train.ema": (0.99, ""),
        }

    def load_record(self, record: PointRecord) -> Batch:
        """All points are moved inside the image, so that no crop's edge can lose one."""
        image = self.read_pixels(record)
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
        return draw_keypoints(as_picture(sample["image"]).contiguous(), sample["points"][None], colors="red", radius=2)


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
        image = jitter(image, strength)
    if random.random() < config.blur_probability:
        image = v2.GaussianBlur(5, (0.1, 5.0))(image)
    if random.random() < config.noise_probability:
        draws = torch.rand(image.shape)
        image = image.masked_fill(draws < config.noise, 255).masked_fill(draws >= 1 - config.noise, 0)
    return {"image": image, "points": points}
