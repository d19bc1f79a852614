"""Densification by MCMC (Kheradmand et al., 2024): faint Gaussians move onto solid ones, and the count grows."""

import math

import torch
from torch import Tensor

from raytrain_jobs.tasks.rendering.splats.gaussians import Gaussians, rotation_matrices

_FAINT = 0.005
_MOST_WAYS = 51
_LEAST_GROWTH = 1.05
_NOISELESS = math.log(0.15 / 0.85)  # at this opacity the noise is down to a millionth


def grown_count(count: int, budget: int, rounds_left: int) -> int:
    """By 5%, or faster where that would not fill the budget in these rounds."""
    return max(count, min(budget, math.ceil(count * max(_LEAST_GROWTH, (budget / count) ** (1 / max(1, rounds_left))))))


def shared(opacities: Tensor, ways: Tensor) -> tuple[Tensor, Tensor]:
    """The opacity and the factor on the scales with which so many copies, in one place, look like the one did."""
    each = (1 - (1 - opacities) ** (1 / ways)).clamp(max=1 - 1e-7)
    k = torch.arange(1, _MOST_WAYS + 1, dtype=torch.float64)
    # C(n, k) (-o)^k, by its recurrence; it is zero beyond n.
    terms = ((ways[:, None] - k + 1) / k * -each[:, None]).cumprod(1)
    return each, opacities / -(terms / k.sqrt()).sum(1)


def densify(gaussians: Gaussians, count: int) -> tuple[Gaussians, Tensor]:
    """So many Gaussians, and for each the row whose optimiser state it keeps, or -1.

    The draws are made on the host, where every worker gets the same.
    """
    opacities = gaussians.opacities.cpu().double().sigmoid()
    is_alive, rows = opacities > _FAINT, torch.arange(count)
    is_alive |= ~is_alive.any()
    vacant = torch.cat([(~is_alive).nonzero()[:, 0], rows[len(opacities) :]])
    cumulative = (opacities * is_alive).cumsum(0)
    draws = (1 - torch.rand(len(vacant), dtype=torch.float64)) * cumulative[-1]
    rows[vacant] = torch.searchsorted(cumulative, draws)
    ways = torch.bincount(rows)[rows]
    split = (ways > 1).nonzero()[:, 0]
    each, factors = shared(opacities[rows[split]], ways[split].clamp(max=_MOST_WAYS).double())

    device = gaussians.means.device
    new, changed = Gaussians(*(values[rows.to(device)] for values in gaussians)), split.to(device)
    new.opacities[changed] = each.clamp(min=_FAINT).logit().to(new.opacities)
    new.scales[changed] += factors.log().to(new.scales)[:, None]
    return new, rows.masked_fill(ways > 1, -1)


def jitter(gaussians: Gaussians, strength: float) -> None:
    """Moves the faint ones at random, most along their long axes, so that they find where they are needed."""
    means = gaussians.means
    # A GPU does them all sooner than the host could ask which.
    rows = (gaussians.opacities < _NOISELESS).nonzero()[:, 0] if means.is_cpu else slice(None)
    axes, variances = rotation_matrices(gaussians.rotations[rows]), (2 * gaussians.scales[rows]).exp()
    gate = (100 * (_FAINT - gaussians.opacities[rows].sigmoid())).sigmoid()
    means[rows] += (axes * (variances * torch.randn_like(variances))[:, None]).sum(2) * (strength * gate[:, None])
