"""DM-Count, DACE and ZIP, with the original's named parts. Maps are [B, C, h, w] and float32."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytrain_jobs.tasks.counting.config import Bins, CountLossConfig
from raytrain_jobs.tasks.counting.points import bin_of

Terms = tuple[Tensor, dict[str, Tensor]]
"""A weighted total, and its unweighted parts."""
_EPSILON = 1e-8
# Part of the method, not only a guard: it bounds the potential, and log-domain Sinkhorn gives another gradient.
_DELTA = 1e-16
_CONVERGED = 1e-9
# CPUs are slow at subnormal numbers, which must not be dropped. So kernels are this many times too large.
_LIFT = 2.0**60
_UNDERFLOW = 104  # exp(-104) is zero in float32


def _per_image(losses: Tensor) -> Tensor:
    """Summed over blocks, and averaged over the batch."""
    return losses.sum() / len(losses)


def density_loss(
    density: Tensor, blocks: Tensor, points: list[Tensor], reduction: int, config: CountLossConfig
) -> Terms:
    """Compares `density` with the true counts `blocks`, both [B, 1, h, w]. `points` has [N, 2] for each image."""
    if config.count_term == "dmcount":
        total, parts = _dm_count(density, blocks, points, reduction, config)
    else:
        total = _per_image((density - blocks).abs() if config.count_term == "mae" else (density - blocks).square())
        parts = {f"{config.count_term}_loss": total}
    return config.count_weight * total, parts


def _dm_count(density: Tensor, blocks: Tensor, points: list[Tensor], reduction: int, config: CountLossConfig) -> Terms:
    predicted, labelled = _image_sums(density), _image_sums(blocks)
    shares = density / (predicted + _EPSILON)
    parts = {
        "count_loss": _per_image((predicted - labelled).abs()),
        "tv_loss": _per_image(labelled * (shares - blocks / (labelled + _EPSILON)).abs()),
    }
    total = parts["count_loss"] + config.tv_weight * parts["tv_loss"]
    # The transport term is only a gradient: its value is zero up to rounding. So scoring leaves it out.
    if density.requires_grad and config.ot_weight:
        potential, cost = solve_transport(shares[:, 0], points, reduction, config)
        potential = potential[:, None]
        gradient = (predicted * potential - _image_sums(density * potential)) / (predicted.square() + _EPSILON)
        parts |= {"ot_loss": (density * gradient.detach()).sum(), "transport_cost": cost}
        total = total + config.ot_weight * parts["ot_loss"]
    return total, parts


def bin_loss(logits: Tensor, blocks: Tensor, bins: Bins) -> Tensor:
    """DACE's classification term."""
    return _per_image(F.cross_entropy(logits, bin_of(blocks[:, 0], bins), reduction="none"))


def zip_loss(
    gate_logits: Tensor, logits: Tensor, rate: Tensor, blocks: Tensor, bins: Bins, config: CountLossConfig
) -> Terms:
    """`gate_logits` are for (always empty, Poisson), and `logits` for the bins above zero."""
    always_empty, poisson = gate_logits.softmax(dim=1).split(1, dim=1)
    density, is_empty, above_zero = poisson * rate, blocks == 0, bin_of(blocks[:, 0], bins) - 1
    if_empty = -torch.log(always_empty + poisson * torch.exp(-rate) + _EPSILON)
    if_occupied = -torch.log(poisson + _EPSILON) - blocks * torch.log(rate + _EPSILON) + rate
    parts = {
        "reg_zipnll": _per_image(torch.where(is_empty, if_empty, if_occupied)),
        "cls_zice": _per_image(F.cross_entropy(logits, above_zero, ignore_index=-1, reduction="none")),
        "cnt_loss": _per_image((_image_sums(density) - _image_sums(blocks)).abs()),
    }
    total = parts["reg_zipnll"] + parts["cls_zice"] + config.count_weight * parts["cnt_loss"]
    for scale in (1, 2, 4) if config.multiscale_weight else ():
        parts[f"aux_mae_loss_{scale}"] = _per_image(F.avg_pool2d(density - blocks, scale, ceil_mode=True).abs())
        total = total + config.multiscale_weight * scale / 4 * parts[f"aux_mae_loss_{scale}"]
    return total, parts


class Transport(NamedTuple):
    potential: Tensor
    """[B, h, w]; zero for an image without points."""
    cost: Tensor
    """Summed over the batch."""


@torch.no_grad()
def solve_transport(shares: Tensor, points: list[Tensor], reduction: int, config: CountLossConfig) -> Transport:
    """DM-Count's optimal transport from head points to cells. `shares`, [B, h, w], is each density over its sum.

    The Gaussian kernel is never a dense matrix of points by cells. On a GPU it is a product of one factor for rows
    and one for columns. On a CPU it is sparse, since in float32 it is exactly zero beyond a few cells.
    """
    shares = shares.detach()
    padded = pad_sequence(points, batch_first=True).to(shares)
    is_point = pad_sequence([shares.new_ones(len(image)) for image in points], batch_first=True)[..., None]
    masses = is_point / is_point.sum(dim=1, keepdim=True).clamp(min=1)
    kernel = _kernel_type(shares, reduction, config)(padded, is_point, shares.shape[1:], reduction, config)
    u, v = masses, torch.full_like(shares, 1 / shares[0].numel())
    lifted_shares, lifted_masses, active = _LIFT * shares, _LIFT * masses, _image_sums(v) > 0
    for iteration in range(1, config.ot_iterations + 1):
        next_v = lifted_shares / kernel.to_cells(u).add_(_LIFT * _DELTA)
        next_u = lifted_masses / kernel.to_points(next_v).add_(_LIFT * _DELTA)
        # An image that has stopped is frozen, not dropped, which would need the host to know.
        active &= _image_sums(next_u) + _image_sums(next_v) < math.inf
        if isinstance(kernel, _Windowed) and active.all():
            u, v = next_u, next_v
        else:
            u, v = torch.where(active, next_u, u), torch.where(active, next_v, v)
        if iteration % 10 == 0:
            active &= _image_sums((shares - v * (kernel.to_cells(u) / _LIFT)).square()) > _CONVERGED
    potential = config.ot_regularisation * torch.log(v + _DELTA) * (_image_sums(is_point) > 0)
    return Transport(potential, (u * (kernel.costs_to_points(v) / _LIFT)).sum())


def _kernel_type(shares: Tensor, reduction: int, config: CountLossConfig) -> "type[_Separable | _Windowed]":
    is_local = not config.normalised_coordinates and _window(reduction, config) <= min(shares.shape[1:]) / 2
    return _Windowed if is_local and shares.is_cpu else _Separable


def _window(reduction: int, config: CountLossConfig) -> int:
    """How many cells along an axis a point can reach."""
    return int(2 * math.sqrt(_UNDERFLOW * config.ot_regularisation) / reduction) + 1


class _Separable:
    """Memory is points x (rows + columns). `u` is [B, N, 1], and `v` is [B, h, w]."""

    def __init__(self, points: Tensor, is_point: Tensor, shape: torch.Size, reduction: int, config: CountLossConfig):
        def costs(axis: int, cells: int) -> Tensor:
            distances = points[..., axis, None] - (torch.arange(cells, device=points.device) + 0.5) * reduction
            return (distances * (2 / (cells * reduction)) if config.normalised_coordinates else distances).square()

        self._row_costs, self._column_costs = costs(1, shape[0]), costs(0, shape[1])
        self._rows = _LIFT**0.5 * torch.exp(-self._row_costs / config.ot_regularisation)
        self._columns = _LIFT**0.5 * torch.exp(-self._column_costs / config.ot_regularisation)

    def to_cells(self, u: Tensor) -> Tensor:
        return (self._rows * u).mT @ self._columns

    def to_points(self, v: Tensor) -> Tensor:
        return (self._rows @ v * self._columns).sum(dim=2, keepdim=True)

    def costs_to_points(self, v: Tensor) -> Tensor:
        by_cost = (self._rows * self._row_costs) @ v + self._rows @ v * self._column_costs
        return (by_cost * self._columns).sum(dim=2, keepdim=True)


class _Windowed:
    """One sparse matrix for the whole batch. Building it reads values, for which a GPU would have to wait."""

    def __init__(self, points: Tensor, is_point: Tensor, shape: torch.Size, reduction: int, config: CountLossConfig):
        side, (images, slots), (height, width) = _window(reduction, config), points.shape[:2], shape
        self._shapes = (images, slots, 1), (images, height, width)
        last = torch.tensor([width, height]) - side
        first = torch.minimum((points / reduction - side / 2).round().clamp(min=0), last)
        places = first[..., None] + torch.arange(side)
        x_costs, y_costs = (points[..., None] - (places + 0.5) * reduction).square().unbind(2)
        costs = (y_costs[..., None] + x_costs[..., None, :]).flatten(0, 1).flatten(1)
        x, y = places.int().unbind(2)
        rows = torch.arange(images, dtype=torch.int32)[:, None, None] * height + y
        cells = rows[..., None] * width + x[..., None, :]
        is_kept = (costs < _UNDERFLOW * config.ot_regularisation) & is_point.view(-1, 1).bool()
        kept, counts = is_kept.flatten().nonzero()[:, 0], is_kept.sum(dim=1, dtype=torch.int32)
        costs, cells = costs.flatten()[kept], cells.flatten()[kept]
        weights, size = _LIFT * torch.exp(-costs / config.ot_regularisation), (images * slots, images * height * width)
        starts = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        # SciPy multiplies by the transpose without building it, and faster than torch does on such short rows.
        layout = (cells.numpy(), starts.numpy())
        self._matrix, self._costs = (csr_array((one.numpy(), *layout), size) for one in (weights, weights * costs))
        self._transposed = self._matrix.T

    def to_cells(self, u: Tensor) -> Tensor:
        return torch.from_numpy((self._transposed @ u.numpy().ravel()).reshape(self._shapes[1]))

    def to_points(self, v: Tensor) -> Tensor:
        return torch.from_numpy((self._matrix @ v.numpy().ravel()).reshape(self._shapes[0]))

    def costs_to_points(self, v: Tensor) -> Tensor:
        return torch.from_numpy((self._costs @ v.numpy().ravel()).reshape(self._shapes[0]))


def _image_sums(values: Tensor) -> Tensor:
    return values.sum(dim=tuple(range(1, values.ndim)), keepdim=True)
