"""DM-Count's optimal transport from head points to cells, by Sinkhorn's iterations."""

import math
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytrain_jobs.tasks.counting.config import CountLossConfig

# Part of the method, not only a guard: it bounds the potential, and log-domain Sinkhorn gives another gradient.
_DELTA = 1e-16
_CONVERGED = 1e-9
# CPUs are slow at subnormal numbers, which must not be dropped. So kernels are this many times too large.
_LIFT = 2.0**60
_UNDERFLOW = 104  # exp(-104) is zero in float32
_HAS_NUMBA = find_spec("numba") is not None  # `submit` does not demand it of a cluster


class Transport(NamedTuple):
    potential: Tensor
    """[B, h, w]; zero for an image without points."""
    cost: Tensor
    """Summed over the batch."""


@torch.no_grad()
def solve_transport(shares: Tensor, points: list[Tensor], reduction: int, config: CountLossConfig) -> Transport:
    """`shares`, [B, h, w], is each density over its sum.

    The Gaussian kernel is never a dense matrix of points by cells. On a GPU it is a product of one factor for rows
    and one for columns. On a CPU it is a window around each point, since in float32 it is zero beyond a few cells.
    """
    solve = _by_windows if _has_windows(shares, reduction, config) else _by_factors
    return solve(shares.detach(), points, reduction, config)


def _has_windows(shares: Tensor, reduction: int, config: CountLossConfig) -> bool:
    is_local = not config.normalised_coordinates and _window(reduction, config) <= min(shares.shape[1:])
    return is_local and shares.is_cpu and shares.dtype == torch.float32 and _HAS_NUMBA


def _window(reduction: int, config: CountLossConfig) -> int:
    """How many cells along an axis a point can reach."""
    return int(2 * math.sqrt(_UNDERFLOW * config.ot_regularisation) / reduction) + 1


def _by_windows(shares: Tensor, points: list[Tensor], reduction: int, config: CountLossConfig) -> Transport:
    from raytrain_jobs.tasks.counting.sinkhorn_cpu import solve  # numba takes half a second to import

    regularisation, potential, cost = float(config.ot_regularisation), torch.zeros_like(shares), 0.0
    window = _window(reduction, config), reduction, regularisation, _UNDERFLOW * regularisation
    for image, heads in enumerate(points):
        if len(heads):
            arrays = (one.float().contiguous().numpy() for one in (shares[image], heads))
            v, own_cost = solve(*arrays, window, config.ot_iterations, (_LIFT, _DELTA, _CONVERGED))
            potential[image] = regularisation * torch.log(torch.from_numpy(v) + _DELTA).view(shares.shape[1:])
            cost += own_cost
    return Transport(potential, shares.new_tensor(cost))


def _by_factors(shares: Tensor, points: list[Tensor], reduction: int, config: CountLossConfig) -> Transport:
    padded = pad_sequence(points, batch_first=True).to(shares)
    is_point = pad_sequence([shares.new_ones(len(image)) for image in points], batch_first=True)[..., None]
    masses = is_point / is_point.sum(dim=1, keepdim=True).clamp(min=1)
    kernel = _Separable(padded, shares.shape[1:], reduction, config)
    u, v = masses, torch.full_like(shares, 1 / shares[0].numel())
    lifted_shares, lifted_masses, active = _LIFT * shares, _LIFT * masses, image_sums(v) > 0
    for iteration in range(1, config.ot_iterations + 1):
        next_v = lifted_shares / kernel.to_cells(u).add_(_LIFT * _DELTA)
        next_u = lifted_masses / kernel.to_points(next_v).add_(_LIFT * _DELTA)
        # An image that has stopped is frozen, not dropped, which would need the host to know.
        active &= image_sums(next_u) + image_sums(next_v) < math.inf
        u, v = torch.where(active, next_u, u), torch.where(active, next_v, v)
        if iteration % 10 == 0:
            active &= image_sums((shares - v * (kernel.to_cells(u) / _LIFT)).square()) > _CONVERGED
    potential = config.ot_regularisation * torch.log(v + _DELTA) * (image_sums(is_point) > 0)
    return Transport(potential, (u * (kernel.costs_to_points(v) / _LIFT)).sum())


class _Separable:
    """Memory is points x (rows + columns). `u` is [B, N, 1], and `v` is [B, h, w]."""

    def __init__(self, points: Tensor, shape: torch.Size, reduction: int, config: CountLossConfig):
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


def image_sums(values: Tensor) -> Tensor:
    return values.sum(dim=tuple(range(1, values.ndim)), keepdim=True)
