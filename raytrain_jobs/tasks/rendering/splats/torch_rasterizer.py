"""The reference rasteriser, in plain PyTorch for any device. It lists and sorts the pairs of a Gaussian and a pixel."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raytrain_jobs.engine.transfers import constant
from raytrain_jobs.tasks.rendering.splats.gaussians import (
    LEAST_ALPHA,
    LEAST_LIGHT,
    MOST_ALPHA,
    SH_0,
    Frustum,
    Gaussians,
    rotation_matrices,
)
from raytrain_jobs.tasks.rendering.splats.harmonics import basis

PAIRS_AT_ONCE = 2**24  # about 2 GB


class Projected(NamedTuple):
    centres: Tensor
    """[N, 2], in pixels."""
    conics: Tensor
    """[N, 3]: xx, xy and yy of the inverse covariance."""
    opacities: Tensor
    depths: Tensor
    reach: Tensor
    """[N, 2]: how far from its centre a Gaussian shows, along x and y. NaN for one that does not."""


def project(gaussians: Gaussians, frustum: Frustum) -> Projected:
    """No matrix products, which a GPU may round to TF32."""
    means = gaussians.means
    rotation, translation = (constant(part.tolist(), means) for part in (frustum.rotation, frustum.translation))
    local = (means[:, None] * rotation).sum(2) + translation
    depths, limits = local[:, 2:].clamp(min=frustum.near), constant(frustum.slope_limits, means)
    slopes, focal = local[:, :2] / depths, constant([frustum.fx, frustum.fy], means)
    held = slopes.clamp(limits[::2], limits[1::2])
    jacobian = (focal / depths)[..., None] * (rotation[:2] - held[..., None] * rotation[2])
    axes = rotation_matrices(gaussians.rotations) * gaussians.scales.exp()[:, None]
    across, down = (jacobian[..., None] * axes[:, None]).sum(2).unbind(1)
    xx, xy, yy = across.square().sum(1), (across * down).sum(1), down.square().sum(1)
    bare = torch.linalg.cross(across, down).square().sum(1)  # xx * yy - xy², which would cancel for a needle
    determinant = bare + frustum.dilation * (xx + yy + frustum.dilation)
    xx, yy, opacities = xx + frustum.dilation, yy + frustum.dilation, gaussians.opacities.sigmoid()
    if frustum.antialias:
        opacities = opacities * (bare / determinant).clamp(min=1e-12).sqrt()
    with torch.no_grad():
        room = 2 * (opacities * (local[:, 2] > frustum.near) / LEAST_ALPHA).log()
        reach = (room[:, None] * torch.stack([xx, yy], dim=1)).sqrt()
    centres = focal * slopes + constant([frustum.cx, frustum.cy], means)
    conics = torch.stack([yy, -xy, xx], dim=1) / determinant[:, None]
    return Projected(centres, conics, opacities, depths[:, 0].detach(), reach)


def shade(gaussians: Gaussians, frustum: Frustum) -> Tensor:
    """The colours, [N, 3], as seen from the camera."""
    origin = constant((-frustum.rotation.T @ frustum.translation).tolist(), gaussians.means)
    count = (frustum.degree + 1) ** 2 - 1
    values = torch.stack(basis(*F.normalize(gaussians.means - origin, dim=1).unbind(1)), dim=1)
    varying = (values[:, :count, None] * gaussians.harmonics[:, :count]).sum(1)
    return (0.5 + SH_0 * gaussians.colours + varying).clamp(min=0)


def rasterize(gaussians: Gaussians, frustum: Frustum) -> Tensor:
    """A large picture is drawn in bands of rows, which the backward pass draws again one at a time."""
    seen, width, height = project(gaussians, frustum), frustum.width, frustum.height
    shapes = torch.cat([seen.centres, seen.conics, seen.opacities[:, None]], dim=1)
    values = torch.cat([shade(gaussians, frustum), torch.ones_like(shapes[:, :1]), seen.depths[:, None]], dim=1)
    with torch.no_grad():
        first = (seen.centres - seen.reach).ceil().clamp(min=0)
        end = torch.minimum((seen.centres + seen.reach).floor() + 1, constant([width, height], first))
        order = seen.depths.argsort(stable=True)
        order = order[(first < end).all(1)[order]]
        first, end = first[order].long(), end[order].long()
        widths = end[:, 0] - first[:, 0]
        changes = widths.new_zeros(height + 1).index_add_(0, first[:, 1], widths).index_add_(0, end[:, 1], -widths)
        pairs_above = changes[:-1].cumsum(0).cumsum(0).cpu()
        band_heights = (pairs_above // PAIRS_AT_ONCE).unique_consecutive(return_counts=True)[1].tolist()
    shapes, values, bands, top = shapes.index_select(0, order), values.index_select(0, order), [], 0
    for rows in band_heights:
        inputs = (shapes, values, first, end, range(top, top := top + rows), width)
        bands += [checkpoint(_draw, *inputs, use_reentrant=False) if len(band_heights) > 1 else _draw(*inputs)]
    image = torch.cat(bands).T.unflatten(1, (height, width))
    return torch.cat([image[:4], image[4:].detach()])


def _draw(shapes: Tensor, values: Tensor, first: Tensor, end: Tensor, rows: range, width: int) -> Tensor:
    """[pixels of the rows, 5]. The Gaussians are in order of depth."""
    with torch.no_grad():
        top, widths = first[:, 1].clamp(min=rows.start), end[:, 0] - first[:, 0]
        areas = widths * (end[:, 1].clamp(max=rows.stop) - top).clamp(min=0)
        which = torch.repeat_interleave(areas)
        place = torch.arange(len(which), device=which.device) - (areas.cumsum(0) - areas)[which]
        pixels = (top[which] + place // widths[which]) * width + first[which, 0] + place % widths[which]
        alphas = _alphas(shapes, which, pixels, width)
        kept = (alphas >= LEAST_ALPHA).nonzero()[:, 0]
        kept = kept[pixels[kept].argsort(stable=True)]
        kept = kept[_log_light(alphas[kept], pixels[kept])[1] > math.log(LEAST_LIGHT)]
        which, pixels = which[kept], pixels[kept]
    alphas = _alphas(shapes, which, pixels, width)
    weights = alphas * _log_light(alphas, pixels)[0].exp()
    sums = values.new_zeros(len(rows) * width, 5)
    return sums.index_add(0, pixels - rows.start * width, weights[:, None] * values.index_select(0, which))


def _alphas(shapes: Tensor, which: Tensor, pixels: Tensor, width: int) -> Tensor:
    x, y, xx, xy, yy, opacity = shapes.index_select(0, which).unbind(1)
    dx, dy = pixels % width - x, pixels // width - y
    return (opacity * torch.exp(-0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy)).clamp(max=MOST_ALPHA)


def _log_light(alphas: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the transmittance before and after each pair. One sum runs over all pixels, so in float64."""
    own = torch.log1p(-alphas).double()
    before = own.cumsum(0) - own
    before = before - before.index_select(0, torch.searchsorted(pixels, pixels))
    return before.to(alphas.dtype), (before + own).to(alphas.dtype)
