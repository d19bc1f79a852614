"""The one volume renderer: where to sample a ray, and how samples become a pixel."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Traced:
    """What a field found along N rays, at S depths each."""

    weights: Tensor
    colours: Tensor
    """[N, S, 3]"""
    depths: Tensor


def intersect_box(origins: Tensor, directions: Tensor, box: Tensor, least: float = 0.0) -> tuple[Tensor, Tensor]:
    """Depths, [N], at which rays enter and leave the box, [2, 3]. For a miss both are `least`."""
    faces = (box[:, None] - origins) / torch.where(directions.abs() < 1e-10, 1e-10, directions)
    near, far = faces.amin(0).amax(1).clamp(min=least), faces.amax(0).amin(1)
    hit = near < far
    return torch.where(hit, near, least), torch.where(hit, far, least)


def even_depths(near: Tensor, far: Tensor, count: int, jitter: bool) -> Tensor:
    """[N, count], both ends included. Jitter moves each between its neighbouring midpoints."""
    depths = torch.lerp(near[:, None], far[:, None], torch.linspace(0, 1, count, device=near.device))
    if not jitter:
        return depths
    edges = torch.cat([depths[:, :1], midpoints(depths), depths[:, -1:]], dim=1)
    return torch.lerp(edges[:, :-1], edges[:, 1:], torch.rand_like(depths))


def midpoints(depths: Tensor) -> Tensor:
    """[rays, samples] to [rays, samples - 1]."""
    return (depths[:, 1:] + depths[:, :-1]) / 2


def depths_by_weight(edges: Tensor, weights: Tensor, count: int, jitter: bool) -> Tensor:
    """Inverts the distribution with `weights`, [N, K], between `edges`, [N, K + 1]."""
    weights = weights.detach() + 1e-5
    cumulative = F.pad((weights / weights.sum(1, keepdim=True)).cumsum(1), (1, 0))
    quantiles = torch.linspace(0, 1, count, device=edges.device).repeat(len(edges), 1)
    if jitter:
        quantiles = torch.rand_like(quantiles)
    found = torch.searchsorted(cumulative, quantiles, right=True)
    below, above = (found - 1).clamp(min=0), found.clamp(max=weights.shape[1])
    start, span = cumulative.gather(1, below), cumulative.gather(1, above) - cumulative.gather(1, below)
    return torch.lerp(edges.gather(1, below), edges.gather(1, above), (quantiles - start) / span.where(span >= 1e-5, 1))


def gaps_between(depths: Tensor, directions: Tensor, last_gap: float | None = None) -> Tensor:
    """World distances, [N, S]. The last repeats the one before: an infinite one makes any haze a wall."""
    gaps = depths.diff(dim=1)
    last = gaps[:, -1:] if last_gap is None else torch.full_like(gaps[:, -1:], last_gap)
    return torch.cat([gaps, last], dim=1) * directions.norm(dim=1, keepdim=True)


def transmittance(thickness: Tensor) -> Tensor:
    """The share of light that reaches each sample, from density times gap, [N, S]."""
    return torch.exp(-F.pad(thickness[:, :-1].cumsum(1), (1, 0)))


def sample_weights(thickness: Tensor) -> Tensor:
    """Each sample's share of its ray's colour, from optical thickness; both are [rays, samples]."""
    return -torch.expm1(-thickness) * transmittance(thickness)


def composite(traced: Traced, background: float) -> dict[str, Tensor]:
    """`rgb_map` [rays, 3], and the opacity, depth and disparity maps, [rays]."""
    opacity, depth = traced.weights.sum(1), (traced.weights * traced.depths).sum(1)
    return {
        "rgb_map": (traced.weights[..., None] * traced.colours).sum(1) + background * (1 - opacity[:, None]),
        "acc_map": opacity,
        "depth_map": depth,
        "disp_map": opacity / depth.clamp(min=1e-10),
    }
