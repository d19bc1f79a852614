"""3 x 3 x 3 convolutions over the active sites of a lattice, as one gather and one matrix product."""

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.tasks.rendering.fields.lattice import dilate, look_up, number_sites


@dataclass(frozen=True)
class Level:
    rows: Tensor
    neighbours: Tensor
    """[sites, 27]: the rows that a convolution within this level reads."""
    sources: Tensor | None
    """[sites, 27]: the rows of the finer level that the stride-2 convolution reads."""


def build_levels(active: Tensor, count: int) -> list[Level]:
    """A coarser site q is active if any finer site 2q + k is, with k in {-1, 0, 1} along each axis."""
    kernel = torch.tensor(list(product((-1, 0, 1), repeat=3)), device=active.device)
    levels: list[Level] = []
    for _ in range(count):
        if levels:
            active = dilate(active)[::2, ::2, ::2].contiguous()
        rows, sites = number_sites(active), active.nonzero()[:, None]
        sources = look_up(levels[-1].rows, 2 * sites + kernel) if levels else None
        levels.append(Level(rows, look_up(rows, sites + kernel), sources))
    return levels


def with_empty_row(features: Tensor) -> Tensor:
    return F.pad(features, (0, 0, 1, 0))


class SparseConvolution(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(27 * inputs, outputs, bias=False)

    def forward(self, features: Tensor, table: Tensor) -> Tensor:  # type: ignore[override]
        """[input sites, inputs] to [len(table), outputs]."""
        return super().forward(with_empty_row(features).index_select(0, table.flatten()).view(len(table), -1))


class SparseBlock(nn.Module):
    """Normalises by the current frame alone, in training and inference."""

    def __init__(self, inputs: int, outputs: int, strided: bool) -> None:
        super().__init__()
        self.convolution = SparseConvolution(inputs, outputs)
        # It starts as a blur or as a mix of channels, neither of which minds where the voxels' borders fall.
        along = torch.tensor([0.5 * strided, 1, 0.5 * strided])
        taps = torch.einsum("i,j,k->ijk", along, along, along).view(27, 1)
        mix = nn.init.orthogonal_(torch.empty(outputs, inputs))
        self.convolution.weight.data.mul_(0.1).add_((taps * mix[:, None]).flatten(1))
        self.norm = nn.BatchNorm1d(outputs, eps=1e-3, track_running_stats=False)

    def forward(self, features: Tensor, table: Tensor) -> Tensor:
        return self.norm(self.convolution(features, table)).relu()
