"""Rendered maps as pictures, uint8 [3, H, W]."""

import torch
from torch import Tensor

from raytrain_jobs.tasks.rendering.cameras import Lens


def colour_picture(colours: Tensor, width: int) -> Tensor:
    """From [H * W, 3] in 0..1."""
    return (colours.detach().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8).view(-1, width, 3).permute(2, 0, 1)


def depth_picture(maps: dict[str, Tensor], lens: Lens) -> Tensor:
    """Near is bright, and empty space black."""
    opacity = maps["acc_map"]
    depth = maps["depth_map"] / opacity.clamp(min=1e-6)
    solid = depth[opacity > 0.5]
    nearest, farthest = (solid.min(), solid.max()) if len(solid) else (depth.min(), depth.max())
    shade = opacity * (1 - 0.85 * (depth - nearest) / (farthest - nearest + 1e-6))
    return colour_picture(shade[:, None].expand(-1, 3), lens.width)


def ray_swatches(rendered: Tensor, truth: Tensor) -> Tensor:
    """Up to 1,024 training rays by brightness: true colours on the left, and rendered ones on the right."""
    side = min(32, int(len(truth) ** 0.5))
    order = truth[: side**2].sum(1).argsort()
    return torch.cat([colour_picture(colours[order], side) for colours in (truth, rendered)], dim=2)
