"""DM-Count, DACE and ZIP, with the original's named parts. Maps are [B, C, h, w] and float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_jobs.tasks.counting.config import Bins, CountLossConfig
from raytrain_jobs.tasks.counting.points import bin_of
from raytrain_jobs.tasks.counting.transport import image_sums, solve_transport

Terms = tuple[Tensor, dict[str, Tensor]]
"""A weighted total, and its unweighted parts."""
_EPSILON = 1e-8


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
    predicted, labelled = image_sums(density), image_sums(blocks)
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
        gradient = (predicted * potential - image_sums(density * potential)) / (predicted.square() + _EPSILON)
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
        "cnt_loss": _per_image((image_sums(density) - image_sums(blocks)).abs()),
    }
    total = parts["reg_zipnll"] + parts["cls_zice"] + config.count_weight * parts["cnt_loss"]
    for scale in (1, 2, 4) if config.multiscale_weight else ():
        parts[f"aux_mae_loss_{scale}"] = _per_image(F.avg_pool2d(density - blocks, scale, ceil_mode=True).abs())
        total = total + config.multiscale_weight * scale / 4 * parts[f"aux_mae_loss_{scale}"]
    return total, parts
