"""Checks a data set before training, and loads its samples."""

from collections import Counter
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from raytrain_jobs.engine.findings import fault, warn
from raytrain_jobs.engine.task import Batch
from raytrain_jobs.errors import name_some
from raytrain_jobs.tasks.counting.blocks import block_counts
from raytrain_jobs.tasks.counting.records import Record, Splits
from raytrain_jobs.vision.checks import image_sizes
from raytrain_jobs.vision.images import read_image


def check_points(root: str, records: list[Record]) -> None:
    strays, total, outside = [], 0, 0
    for record, size in zip(records, image_sizes(root, [record.image for record in records]), strict=True):
        if size is None:
            continue
        height, width = size
        if record.size not in (None, (height, width)):
            fault(
                record.image,
                f"{record.image} has the height and width {height, width}, but was labelled at {record.size}; "
                "label it as it is now.",
            )
        elif count := int(((record.points < 0) | (record.points > (width, height))).any(axis=1).sum()):
            strays.append(record.image)
            outside += count
        total += len(record.points)
    warn("Points outside the image count at its nearest edge", strays)
    if outside > total / 10:
        fault(
            root,
            f"{outside} of {total} points lie outside their images ({name_some([path.name for path in strays])}); "
            "give them as x and y in pixels of the images as they are now.",
        )
    if total > 1 and all((abs(record.points) <= 1).all() for record in records):
        fault(root, "All points lie between 0 and 1; give them in pixels, not as shares of the image.")


def block_histogram(root: str, records: list[Record], reduction: int) -> Tensor:
    """float64: how many blocks hold 0, 1, 2... heads."""
    seen = Counter({0: 0, 1: 0})
    for record, size in zip(records, image_sizes(root, [record.image for record in records]), strict=True):
        if size:
            counts = block_counts(torch.from_numpy(record.points), tuple(size), reduction)
            seen.update(dict(enumerate(torch.bincount(counts.flatten().long()).tolist())))
    return torch.tensor([seen[count] for count in range(max(seen) + 1)], dtype=torch.float64)


def count_table(splits: Splits) -> list[dict[str, Any]]:
    counts = {split: [len(record.points) for record in records] for split, records in splits.items()}
    return [
        {
            "split": split,
            "images": len(of),
            "empty": of.count(0),
            "points": sum(of),
            "least": min(of),
            "mean": fmean(of),
            "most": max(of),
        }
        for split, of in counts.items()
    ]


def load_record(record: Record) -> Batch:
    """image: uint8 [3, H, W]. points: [N, 2], all inside the image, so that no crop's edge can lose one."""
    image = read_image(record.image)
    last = torch.tensor([image.shape[2], image.shape[1]]) - 0.01
    return {"image": image, "points": torch.from_numpy(record.points).clamp(torch.zeros(2), last)}
