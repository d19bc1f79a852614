"""DM-Count's optimal transport from head points to density cells, for a whole batch at once.

The Gaussian kernel is a product of one factor for rows and one for columns, so memory is
points x (rows + columns), not points x cells.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytrain_jobs.tasks.counting.config import Loss

# Part of the method, not only a guard: it bounds the potential, and log-domain Sinkhorn gives another gradient.
_DELTA = 1e-16
_CONVERGED = 1e-9


class Transport(NamedTuple):
    potential: Tensor
    """[B, h, w]; zero for an image without points."""
    cost: Tensor
    """Summed over the batch."""


@torch.no_grad()
def solve_transport(shares: Tensor, points: list[Tensor], reduction: int, config: Loss) -> Transport:
    """`shares` is [B, h, w], float32, each image's density divided by its sum."""
    padded = pad_sequence(points, batch_first=True).to(shares)
    is_point = pad_sequence([shares.new_ones(len(image)) for image in points], batch_first=True)[..., None]
    masses = is_point / is_point.sum(dim=1, keepdim=True).clamp(min=1)
    row_costs, column_costs = (
        _axis_costs(padded[..., axis], cells, reduction, config.normalised_coordinates)
        for axis, cells in ((1, shares.shape[1]), (0, shares.shape[2]))
    )
    rows, columns = (torch.exp(-costs / config.ot_regularisation) for costs in (row_costs, column_costs))

    def to_cells(u: Tensor) -> Tensor:
        return (rows * u).mT @ columns

    def to_points(v: Tensor, row_factor: Tensor = rows, column_factor: Tensor = columns) -> Tensor:
        return (row_factor @ v * column_factor).sum(dim=2, keepdim=True)

    u, v = masses, torch.full_like(shares, 1 / shares[0].numel())
    has_points = active = is_point.sum(dim=1, keepdim=True) > 0
    for iteration in range(1, config.ot_iterations + 1):
        next_v = shares / (to_cells(u) + _DELTA)
        next_u = masses / (to_points(next_v) + _DELTA)
        # An image that has stopped is frozen, not dropped, which would need the host to know.
        active = active & (_image_sums(next_u) + _image_sums(next_v)).isfinite()
        u, v = torch.where(active, next_u, u), torch.where(active, next_v, v)
        if iteration % 10 == 0:
            active = active & (_image_sums((shares - v * to_cells(u)).square()) > _CONVERGED)

    moved = to_points(v, row_factor=rows * row_costs) + to_points(v, column_factor=columns * column_costs)
    return Transport(config.ot_regularisation * torch.log(v + _DELTA) * has_points, (u * moved).sum())


def _axis_costs(coordinates: Tensor, cells: int, reduction: int, normalised: bool) -> Tensor:
    """[B, N] to squared distances from the cells' centres along one axis, [B, N, cells]."""
    centres = (torch.arange(cells, device=coordinates.device) + 0.5) * reduction
    distances = coordinates[..., None] - centres
    return (distances * (2 / (cells * reduction)) if normalised else distances).square()


def _image_sums(values: Tensor) -> Tensor:
    return values.sum(dim=(1, 2), keepdim=True)
