"""What the fields share: their interface, activations, and values on a few sites of a lattice."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.engine.transfers import constant
from raytrain_jobs.tasks.rendering.views import Pose
from raytrain_jobs.tasks.rendering.volume import Traced

_CORNERS = list(product((0, 1), repeat=3))


class RadianceField(nn.Module, ABC):
    """`posed` is what `pose` returned: the work that all rays of one frame share."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(take_stored_shapes)

    def pose(self, pose: Pose | None) -> Any:
        return None

    @abstractmethod
    def trace(self, origins: Tensor, directions: Tensor, posed: Any) -> list[Traced]:
        """One result a pass, the final one last."""

    @abstractmethod
    def density(self, points: Tensor, posed: Any) -> Tensor:
        """[P, 3] in the world to [P]."""

    @abstractmethod
    def bounds(self, posed: Any) -> Tensor:
        """The box, [2, 3], outside which there is nothing."""

    @abstractmethod
    def groups(self) -> dict[str, Iterable[nn.Parameter]]: ...

    def adapt(self, step: int) -> None:
        """May change the field before a training step."""


def take_stored_shapes(field: nn.Module, state: dict[str, Tensor], prefix: str, *unused: object) -> None:
    """Sizes that come from the data or from training are not in the job, so stored weights bring them."""
    for name, own in [*field.named_parameters(recurse=False), *field.named_buffers(recurse=False)]:
        if (stored := state.get(prefix + name)) is not None and stored.shape != own.shape:
            resized = own.new_empty(stored.shape)
            setattr(field, name, nn.Parameter(resized, own.requires_grad) if isinstance(own, nn.Parameter) else resized)


def encode(values: Tensor, octaves: int) -> Tensor:
    """[P, 3] to [P, 3 + 6 * octaves]: x, then sin and cos of x, 2x, 4x..."""
    angles = values[:, None] * 2.0 ** torch.arange(octaves, device=values.device)[:, None]
    return torch.cat([values, torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)], dim=1)


def activate_density(raw: Tensor) -> Tensor:
    """Unlike ReLU, it cannot start dead. The factor lets a surface form in a few thousand steps."""
    return 30 * F.softplus(raw.float() - 4)


def activate_colour(raw: Tensor) -> Tensor:
    """A little wider than 0..1. A plain sigmoid must saturate to show white, and then learns no pattern on it."""
    return 1.1 * raw.float().sigmoid() - 0.05


def relu_layers(*widths: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.kaiming_uniform_(linear.weight, nonlinearity="relu")
        layers.extend([linear, nn.ReLU(inplace=True)])
    return layers


def number_sites(active: Tensor) -> Tensor:
    """bool [X, Y, Z] to int32 rows of a table, in the order of `active.nonzero()`. Row 0 is for inactive sites."""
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
    last_cell = constant(rows.shape, positions) - 2
    cell = torch.minimum(positions.floor().clamp(min=0), last_cell)
    x, y, z = (positions - cell).clamp(0, 1).unbind(1)
    cell_x, cell_y, cell_z = cell.long().unbind(1)
    first = (cell_x * size_y + cell_y) * size_z + cell_z
    offsets = constant([(i * size_y + j) * size_z + k for i, j, k in _CORNERS], first)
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
        total[0].zero_()
        return total, None, None


def interpolate(table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """[sites + 1, C] to [P, C]."""
    return _Interpolation.apply(table.float(), rows, shares)
