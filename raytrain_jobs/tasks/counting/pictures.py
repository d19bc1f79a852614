"""Draws density maps over their images."""

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from raytrain_jobs.vision.images import to_pillow

_LONGEST_SIDE = 1600


def density_overlay(image: Tensor, density: Tensor, reduction: int, caption: str) -> Image.Image:
    """`image` is uint8 [3, H, W] and `density` [h, w]. The heat is relative to the map's own peak."""
    picture = to_pillow(image)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    smooth = F.avg_pool2d(density.cpu().nan_to_num(0, 0, 0)[None], 3, stride=1, padding=1)[0]
    heat = (smooth / smooth.max().clamp(min=0.02)).sqrt()
    colours = (255 * torch.stack([torch.ones_like(heat), heat.square(), 0 * heat, 0.85 * heat])).to(torch.uint8)
    covered = (0, 0, image.shape[2] / reduction, image.shape[1] / reduction)  # the last blocks may overhang
    layer = to_pillow(colours).resize(picture.size, Image.Resampling.BILINEAR, box=covered)
    picture.paste(layer, mask=layer)
    size = max(10, picture.height // 20)
    ImageDraw.Draw(picture).text(
        (4, 2), caption, "white", font_size=size, stroke_width=1 + size // 16, stroke_fill="black"
    )
    return picture
