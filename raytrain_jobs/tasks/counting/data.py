"""Counting's data: it reads and checks the points, settles the bins, and loads and augments samples."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import pil_to_tensor

from raytrain_jobs.data.bands import as_picture, jitter
from raytrain_jobs.data.images import to_pillow
from raytrain_jobs.data.scan import image_sizes
from raytrain_jobs.engine.evaluation import checksum
from raytrain_jobs.engine.task import Batch, Samples, Suggestions
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.models.backbones import is_plain_vit
from raytrain_jobs.tasks.common.labelled_images import LabelledImageData
from raytrain_jobs.tasks.counting.clip_text import text_width
from raytrain_jobs.tasks.counting.config import CountAugmentConfig, CountDataConfig, CountingJob
from raytrain_jobs.tasks.counting.pictures import draw_points, write_lines
from raytrain_jobs.tasks.counting.points import PointLayout, PointRecord, block_counts, resolve_bins
from raytrain_jobs.tasks.counting.reading import check_points, read_points


class CountingData(LabelledImageData[CountingJob, PointRecord]):
    """A sample has an `image`, [C, H, W], and `points`, [N, 2]; with `data.by_category` also their `categories`, [N].

    A batch has `points` by image and density map, and `blocks`, [B, maps, h, w].
    """

    layout: PointLayout

    def read_layout(self) -> PointLayout:
        if self.job.data.pages == "slices":
            raise InputError("data.pages is slices, but points have no page; save the slices as files of their own.")
        return read_points(self.job, self.root)

    @cached_property
    def _categories(self) -> list[str]:
        """Those that count apart. Unlike the job's, they are known before it is resolved."""
        if not self.job.data.by_category:
            return []
        labelled = {name for records in self.splits.values() for record in records for name in record.categories}
        return self.job.data.category_names or sorted(labelled)

    def training_classes(self) -> list[list[str]] | None:
        return [list(record.categories) for record in self.records("train")] if self.job.data.by_category else None

    def _labels(self, record: PointRecord) -> Batch:
        labels = {"points": torch.from_numpy(record.points)}
        if self.job.data.by_category:
            labels["categories"] = torch.tensor([*map(self._categories.index, record.categories)], dtype=torch.int64)
        return labels

    def _points_by_map(self, labels: Batch) -> list[Tensor]:
        points, categories = labels["points"], labels.get("categories")
        if not self.job.data.by_category:
            return [points]
        if categories is None or len(categories) != len(points):
            problem = "With data.by_category, the function of data.augment.factory must return `categories` too"
            raise InputError(f"{problem}; keep the entry of each point that it keeps.")
        return [points[categories == number] for number in range(len(self._categories))]

    @cached_property
    def histograms(self) -> Tensor:
        """float64 [maps, counts]: how many blocks of the training images hold 0, 1, 2... heads."""
        seen, records = [Counter({0: 0, 1: 0}) for _ in range(len(self._categories) or 1)], self.checked("train")
        for record, size in zip(records, self._sizes(records), strict=True):
            if size:
                for of_map, points in zip(seen, self._points_by_map(self._labels(record)), strict=True):
                    counts = block_counts(points, tuple(size), self.job.model.reduction)
                    of_map.update(dict(enumerate(torch.bincount(counts.flatten().long()).tolist())))
        most = max(map(max, seen))
        return torch.tensor([[of_map[count] for count in range(most + 1)] for of_map in seen], dtype=torch.float64)

    def resolved_job(self) -> CountingJob:
        job, train = super().resolved_job(), self._with_known_points("train")
        sizes = [header.size(job.data.exif) if header else None for header in self.headers]
        check_points(job.data, self.checked("train", "val"), sizes)
        heads = sum(len(record.points) for record in train)
        if self.is_sampled and job.model.bins == "auto" and not self.histograms[:, 1:].any():
            fix = "set model.bins, or let `init` write the job with data.stream=true"
            raise InputError(f"data.stream is true, and the sample of the training images has no point; {fix}.")
        if not heads and not (self.is_sampled and self.layout.is_lazy):
            raise InputError(f"The training images in {job.data.root} have no labelled point; check the labels.")
        if job.data.by_category:
            self._resolve_categories(job.data, train)
        elif job.data.baseline_count == "auto":
            job.data.baseline_count = round(heads / len(train), 5)
        resolve_bins(job.model, self.histograms.sum(dim=0))
        if job.model.head == "clip" and job.model.text_width == "auto":
            job.model.text_width = text_width(job.model)
        return job

    def _with_known_points(self, split: str) -> list[PointRecord]:
        """Label files are all read, even where the data is streamed. Shards are not."""
        return self.checked(split) if self.layout.is_lazy else list(self.records(split))

    def scan_labels(self, records: list[PointRecord]) -> None:
        self._sizes(records)

    def _resolve_categories(self, config: CountDataConfig, train: list[PointRecord]) -> None:
        names, counts = self._categories, Counter(name for record in train for name in record.categories)
        if len(names) < 2:
            raise InputError(f"data.by_category is true, but the labels' only category is {names[0]!r}; remove it.")
        if unseen := [name for name in names if name not in counts]:
            fix = "label some there, or list only the others in data.categories"
            raise InputError(f"The training images have no point of {name_some(unseen)}; {fix}.")
        config.categories = list(names)
        if config.baseline_count == "auto":
            config.baseline_count = [round(counts[name] / len(train), 5) for name in names]

    def check(self) -> None:
        super().check()
        test = self.checked(*self.splits.keys() & {"test"})
        check_points(self.job.data, test, self._sizes(test))

    def _sizes(self, records: list[PointRecord]) -> list[Sequence[int] | None]:
        return image_sizes(self.job.data.root, [record.image for record in records], self.job.data.exif)

    def statistics(self) -> list[dict[str, Any]]:
        def row(of: list[int], **names: str) -> dict[str, Any]:
            sums = {"images": len(of), "empty": of.count(0), "points": sum(of)}
            return {**names, **sums, "least": min(of), "mean": fmean(of), "most": max(of)}

        if not self.job.data.by_category:
            return [row([len(one.points) for one in self.checked(split)], split=split) for split in self.splits]
        return [
            row([one.categories.count(name) for one in records], split=split, category=name)
            for split, records in self.splits.items()
            for name in self._categories
        ]

    def suggest(self) -> Suggestions:
        model, loss = self.job.model, self.job.loss
        is_vit = is_plain_vit(model.backbone)
        is_gentle = is_vit or model.wants_plain_vit
        has_transport = model.head != "zip" and loss.count_term == "dmcount" and not loss.factory
        return super().suggest() | {
            **{key: (value, "another reading is plausible") for key, value in self.layout.choices.items()},
            "data.augment.scale": ([0.85, 1.25], ""),
            "data.augment.overshoot": (0.6, "shows the edges more often"),
            "model.stages": (4, ""),
            **({} if model.head == "clip" else {"model.decoder": ([64], "")}),
            **({"optimizer.lr": (1e-4, "as in the published recipes for ViTs and CLIP")} if is_gentle else {}),
            **(
                {"model.final_norm": (True, "keeps the ViT's last LayerNorm")}
                if is_vit and not model.wants_plain_vit
                else {}
            ),
            **({"loss.ot_weight": (0.02, "")} if has_transport else {}),
            "train.ema": (0.99, ""),
        }

    def load_record(self, record: PointRecord) -> Batch:
        """All points are moved inside the image, so that no crop's edge can lose one."""
        image, labels = self.read_pixels(record), self._labels(record)
        last = torch.tensor([image.shape[2], image.shape[1]]) - 0.01
        return {"image": image, **labels, "points": labels["points"].clamp(torch.zeros(2), last)}

    def checksums_of(self, split: str) -> list[int]:
        def of(record: PointRecord) -> int:
            order = np.lexsort(record.points.T)  # tools export the same points in any order
            return checksum([record.points[order], [record.categories[row] for row in order if record.categories]])

        return [of(record) for record in self.records(split)]

    def augment(self, sample: Batch) -> Batch:
        return augment(sample, self.job.data.augment)

    def scoring_samples(self, split: str) -> Samples:
        whole, given = super().scoring_samples(split), self.job.data.baseline_count
        guess = torch.tensor(given, dtype=torch.float64) if isinstance(given, list) else given
        return replace(whole, load=lambda index: whole.load(index) | {"guess": guess})

    def collate(self, samples: list[Batch]) -> Batch:
        by_image, size = [self._points_by_map(sample) for sample in samples], samples[0]["image"].shape[-2:]
        blocks = [torch.cat([block_counts(one, size, self.job.model.reduction) for one in of]) for of in by_image]
        rest = [{name: one[name] for name in one if name not in ("points", "categories")} for one in samples]
        return super().collate(rest) | {"points": by_image, "blocks": torch.stack(blocks)}

    def draw_sample(self, sample: Batch) -> Tensor:
        picture = to_pillow(as_picture(sample["image"]))
        draw_points(picture, self._points_by_map(sample))
        write_lines(picture, self._categories)
        return pil_to_tensor(picture)


def augment(sample: Batch, config: CountAugmentConfig) -> Batch:
    """The original trainer's."""
    image, points, crop = sample["image"], sample["points"], config.crop
    height, width = image.shape[-2:]
    # Cutting the largest square out of a small image is the same as enlarging the image first.
    side = max(1, min(int(crop * random.uniform(*config.scale)), height, width))
    reach, rooms = round(config.overshoot * side), (height - side, width - side)
    if config.near_points and len(points) and random.random() < config.near_points:
        corner = [int(place) - random.randrange(side) for place in random.choice(points.flip(1).tolist())]
    else:
        corner = [random.randint(-reach, room + reach) for room in rooms]
    top, left = (min(max(place, 0), room) for place, room in zip(corner, rooms, strict=True))
    image = v2.functional.resized_crop(image, top, left, side, side, [crop, crop], v2.InterpolationMode.BICUBIC)
    points = points - torch.tensor([left, top])
    is_inside = ((points >= 0) & (points < side)).all(dim=1)
    points = points[is_inside] * (crop / side)
    categories = {"categories": sample["categories"][is_inside]} if "categories" in sample else {}

    if random.random() < config.flip:
        image, points = image.flip(-1), torch.stack([crop - points[:, 0], points[:, 1]], dim=1)
    if random.random() < config.color_jitter_probability and (strength := config.color_jitter):
        image = jitter(image, strength)
    if random.random() < config.blur_probability:
        image = v2.GaussianBlur(5, (0.1, 5.0))(image)
    if random.random() < config.noise_probability:
        draws = torch.rand(image.shape)
        image = image.masked_fill(draws < config.noise, 255).masked_fill(draws >= 1 - config.noise, 0)
    return {"image": image, "points": points, **categories}
