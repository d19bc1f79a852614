"""Checks a data set before training, and loads its samples."""

import logging
from collections import Counter

import torch
from torch import Tensor

from raytrain_jobs.engine.task import Batch
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.blocks import block_counts
from raytrain_jobs.tasks.counting.layouts import Record
from raytrain_jobs.vision.images import read_image, upright_size

log = logging.getLogger(__name__)


def check_points(records: list[Record]) -> None:
    strays, total, outside = [], 0, 0
    for record in records:
        height, width = upright_size(record.image)
        count = int(((record.points < 0) | (record.points > (width, height))).any(axis=1).sum())
        strays += [record.name] if count else []
        total, outside = total + len(record.points), outside + count
    if outside > total / 10:
        raise InputError(
            f"{outside} of {total} points lie outside their images ({name_some(strays)}); give them as x and y "
            "in pixels of the images as they are now."
        )
    if outside:
        log.warning("%d points outside their images count at the nearest edge: %s.", outside, name_some(strays))
    if total > 1 and all((abs(record.points) <= 1).all() for record in records):
        raise InputError("All points lie between 0 and 1; give them in pixels, not as shares of the image.")


def block_histogram(records: list[Record], reduction: int) -> Tensor:
    """float64: how many blocks hold 0, 1, 2... heads."""
    seen: Counter[int] = Counter()
    for record in records:
        counts = block_counts(torch.from_numpy(record.points), upright_size(record.image), reduction)
        seen.update(dict(enumerate(torch.bincount(counts.flatten().long()).tolist())))
    return torch.tensor([seen[count] for count in range(max(seen) + 1)], dtype=torch.float64)


def load_record(record: Record) -> Batch:
    """image: uint8 [3, H, W]. points: [N, 2], all inside the image, so that no crop's edge can lose one."""
    image = read_image(record.image)
    last = torch.tensor([image.shape[2], image.shape[1]]) - 0.01
    return {"image": image, "points": torch.from_numpy(record.points).clamp(torch.zeros(2), last)}
