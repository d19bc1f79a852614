"""Values on a few sites of a lattice: a table with a row a site, and a volume of row numbers.

Row 0 stands for every inactive site, and is zero.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CORNERS = list(product((0, 1), repeat=3))


def number_sites(active: Tensor) -> Tensor:
    """bool [X, Y, Z] to int32 row numbers, in the order of `active.nonzero()`."""
    return active.flatten().cumsum(0, dtype=torch.int32).view(active.shape) * active


def dilate(active: Tensor) -> Tensor:
    """By 3 x 3 x 3."""
    for axis, size in enumerate(active.shape):
        grown = active.clone()
        grown.narrow(axis, 1, size - 1).logical_or_(active.narrow(axis, 0, size - 1))
        grown.narrow(axis, 0, size - 1).logical_or_(active.narrow(axis, 1, size - 1))
        active = grown
    return active


def look_up(volume: Tensor, sites: Tensor) -> Tensor:
    """The values at integer sites, [..., 3]; zero outside the volume."""
    flat, inside = torch.zeros_like(sites[..., 0]), torch.ones_like(sites[..., 0], dtype=torch.bool)
    for along, size in zip(sites.unbind(-1), volume.shape, strict=True):
        flat, inside = flat * size + along, inside & (along >= 0) & (along < size)
    return volume.flatten()[flat * inside] * inside


def corners(rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rows around positions, [P, 3] in lattice units, and their trilinear shares: both [P, 8].

    Positions outside the lattice take the values at its edge.
    """
    _, size_y, size_z = rows.shape
    last_cell = positions.new_tensor(rows.shape) - 2
    cell = torch.minimum(positions.floor().clamp(min=0), last_cell)
    x, y, z = (positions - cell).clamp(0, 1).unbind(1)
    cell_x, cell_y, cell_z = cell.long().unbind(1)
    first = (cell_x * size_y + cell_y) * size_z + cell_z
    offsets = first.new_tensor([(i * size_y + j) * size_z + k for i, j, k in _CORNERS])
    faces, depths = [a * b for a in (1 - x, x) for b in (1 - y, y)], (1 - z, z)
    shares = torch.stack([face * depth for face in faces for depth in depths], dim=1)
    return rows.flatten().index_select(0, (first[:, None] + offsets).flatten()).view(-1, 8), shares


class _Interpolation(torch.autograd.Function):
    """embedding_bag, whose own backward pass sorts the rows and takes several times as long on a CPU."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        context.save_for_backward(rows, shares)
        context.table_shape = table.shape
        return F.embedding_bag(rows, table, per_sample_weights=shares, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, shares = context.saved_tensors
        total = gradient.new_zeros(context.table_shape)
        parts = (shares[..., None] * gradient[:, None]).flatten(0, 1)
        total.squeeze(1).index_add_(0, rows.flatten().long(), parts.squeeze(1))
        total[0] = 0
        return total, None, None


def interpolate(table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """[sites + 1, C] to [P, C]."""
    return _Interpolation.apply(table.float(), rows, shares)
