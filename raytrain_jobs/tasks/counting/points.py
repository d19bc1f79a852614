"""Head points, their counts by block, and the bins that those suggest."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from raytrain_jobs.data.shapes import check_categories, tally
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.validation import assume
from raytrain_jobs.tasks.counting.config import Bins, CountDataConfig, CountModelConfig

_MOST_BINS = 33
_SHARE_IN_OPEN_BIN = 0.005


@dataclass(frozen=True)
class PointRecord:
    name: str
    image: Path
    points: np.ndarray
    """float32 [N, 2]: x and y in pixels, as labelled."""
    size: tuple[int, int] | None = None
    """The (height, width) at which the image was labelled, if the labels say."""
    file: Path | None = None
    """The file that holds its labels."""
    categories: tuple[str, ...] = ()
    """Of each point, with `data.by_category`."""

    def without_repeats(self) -> "PointRecord":
        """Points of two categories that count apart may share a place."""
        labels = zip(map(tuple, self.points.tolist()), self.categories or [""] * len(self.points), strict=True)
        kept = list({label: row for row, label in enumerate(labels)}.values())
        categories = tuple(self.categories[row] for row in kept) if self.categories else ()
        return replace(self, points=self.points[kept], categories=categories)


Splits = dict[str, list[PointRecord]]


@dataclass(frozen=True)
class PointLayout(Layout[PointRecord]):
    choices: dict[str, str] = field(default_factory=dict)
    """By job key, the readings that were taken where another was plausible. `init` writes them down."""


def choose_categories(counts: Counter[str], config: CountDataConfig) -> None:
    """Checks `data.categories` against the labels, and says what it takes or leaves."""
    check_categories(config.categories, counts)
    if config.categories is None and len(counts) > 1:
        apart = "" if config.by_category else ", and data.by_category=true counts each apart"
        assume(f"All categories count: {tally(counts)}. data.categories chooses among them{apart}.")
    elif others := Counter({name: n for name, n in counts.items() if name not in (config.categories or counts)}):
        assume(f"The categories that data.categories lacks do not count: {tally(others)}.")


def block_counts(points: Tensor, size: tuple[int, ...], reduction: int) -> Tensor:
    """[N, 2] to [1, ceil(H / r), ceil(W / r)]. Every point counts, also on a shared pixel or off the image."""
    rows, columns = (-(-side // reduction) for side in size)
    column, row = (points // reduction).long().unbind(1)
    cells = row.clamp(0, rows - 1) * columns + column.clamp(0, columns - 1)
    return torch.bincount(cells, minlength=rows * columns).view(1, rows, columns).float()


def lower_ends(bins: Bins) -> list[int]:
    return [cast(int, low) for low, _ in bins]


def bin_of(counts: Tensor, bins: Bins) -> Tensor:
    """The bin of each count, as int64 of the same shape."""
    edges = torch.tensor(lower_ends(bins)[1:]).to(counts, non_blocking=True)
    return torch.bucketize(counts.contiguous(), edges, right=True)


def bin_sums(values: Tensor, bins: Bins) -> Tensor:
    """Adds up `values`, which has an entry for each count from 0, by bin."""
    return values.new_zeros(len(bins)).index_add_(0, bin_of(torch.arange(len(values)), bins), values)


def resolve_bins(config: CountModelConfig, histogram: Tensor) -> None:
    """`histogram[n]` is how many training blocks hold n heads."""
    if config.bins == "auto":
        # A bin a count, until the rest is too rare to learn apart.
        at_least = histogram.flip(0).cumsum(0).flip(0)
        is_rare = (at_least <= _SHARE_IN_OPEN_BIN * at_least[1]).tolist()
        top = min(is_rare.index(True) if any(is_rare) else len(histogram) - 1, _MOST_BINS - 1)
        config.bins = [*([count, count] for count in range(top)), [top, None]]  # type: ignore[list-item]
    if config.bins is None or isinstance(config.anchors, list):
        return
    ranges = zip(lower_ends(config.bins), (high for _, high in config.bins), strict=True)
    middles = [float(low if high is None else (low + high) / 2) for low, high in ranges]
    blocks = bin_sums(histogram, config.bins).tolist()
    heads = bin_sums(histogram * torch.arange(len(histogram)), config.bins).tolist()
    by_bin = zip(heads, blocks, middles, strict=True)
    averages = [round(total / count, 5) if count else middle for total, count, middle in by_bin]
    config.anchors = averages if config.anchors == "average" else middles
