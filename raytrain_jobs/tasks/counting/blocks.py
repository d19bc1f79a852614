"""Counts by block, and the bins and anchors that the training labels suggest."""

from typing import cast

import torch
from torch import Tensor

from raytrain_jobs.tasks.counting.config import Bins, Model

_MOST_BINS = 33
_SHARE_IN_OPEN_BIN = 0.005


def block_counts(points: Tensor, size: tuple[int, ...], reduction: int) -> Tensor:
    """[N, 2] to [1, ceil(H / r), ceil(W / r)]. Every point counts, also on a shared pixel or off the image."""
    rows, columns = (-(-side // reduction) for side in size)
    column, row = (points // reduction).long().unbind(1)
    cells = row.clamp(0, rows - 1) * columns + column.clamp(0, columns - 1)
    return torch.bincount(cells, minlength=rows * columns).view(1, rows, columns).float()


def lower_ends(bins: Bins) -> list[int]:
    return [cast(int, low) for low, _ in bins]


def bin_of(counts: Tensor, bins: Bins) -> Tensor:
    edges = torch.tensor(lower_ends(bins)[1:]).to(counts, non_blocking=True)
    return torch.bucketize(counts.contiguous(), edges, right=True)


def bin_sums(values: Tensor, bins: Bins) -> Tensor:
    """Adds up `values`, which has an entry for each count from 0, by bin."""
    return values.new_zeros(len(bins)).index_add_(0, bin_of(torch.arange(len(values)), bins), values)


def resolve_bins(config: Model, histogram: Tensor) -> None:
    """`histogram[n]` is how many training blocks hold n heads."""
    if config.bins == "auto":
        # A bin a count, until the rest is too rare to learn apart.
        at_least = histogram.flip(0).cumsum(0).flip(0)
        is_rare = (at_least <= _SHARE_IN_OPEN_BIN * at_least[1]).tolist()
        top = min(is_rare.index(True) if any(is_rare) else len(histogram) - 1, _MOST_BINS - 1)
        config.bins = [*([count, count] for count in range(top)), [top, None]]  # type: ignore[list-item]
    if config.bins is None or isinstance(config.anchors, list):
        return
    middles = [
        float(low if high is None else (low + high) / 2)
        for low, (_, high) in zip(lower_ends(config.bins), config.bins, strict=True)
    ]
    blocks = bin_sums(histogram, config.bins).tolist()
    heads = bin_sums(histogram * torch.arange(len(histogram)), config.bins).tolist()
    averages = [
        round(total / count, 5) if count else middle
        for total, count, middle in zip(heads, blocks, middles, strict=True)
    ]
    config.anchors = averages if config.anchors == "average" else middles
