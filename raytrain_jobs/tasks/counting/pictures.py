"""Pictures of density maps and of points."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from raytrain_jobs.console.text import printable
from raytrain_jobs.data.bands import as_picture
from raytrain_jobs.data.images import to_pillow

_LONGEST_SIDE = 1600
# By category. None is red or yellow, as the heat below them is.
_COLOURS = ("cyan", "lime", "magenta", "white", "dodgerblue", "pink", "mediumpurple", "darkseagreen", "tan", "teal")


def density_overlay(
    image: Tensor, density: Tensor, reduction: int, points: Sequence[Tensor], titles: Sequence[str]
) -> Image.Image:
    """`density` is [maps, h, w], with a title and perhaps points for each. The heat is relative to each map's peak."""
    picture, density = to_pillow(as_picture(image)), density.cpu()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    smooth = F.avg_pool2d(density.nan_to_num(0, 0, 0), 3, stride=1, padding=1)
    heat = (smooth / smooth.amax(dim=(1, 2), keepdim=True).clamp(min=0.02)).amax(dim=0).sqrt()
    colours = (255 * torch.stack([torch.ones_like(heat), heat.square(), 0 * heat, 0.85 * heat])).to(torch.uint8)
    covered = (0, 0, image.shape[2] / reduction, image.shape[1] / reduction)  # the last blocks may overhang
    layer = to_pillow(colours).resize(picture.size, Image.Resampling.BILINEAR, box=covered)
    picture.paste(layer, mask=layer)
    draw_points(picture, [one.cpu() * (picture.width / image.shape[2]) for one in points])
    write_lines(picture, [f"{title} {one.sum():.1f}".strip() for title, one in zip(titles, density, strict=True)])
    return picture


def draw_points(picture: Image.Image, points: Sequence[Tensor]) -> None:
    """`points` has [N, 2] for each category."""
    pen, radius = ImageDraw.Draw(picture), max(2, min(picture.size) // 200)
    for number, of_category in enumerate(points):
        for x, y in of_category.tolist():
            pen.circle((x, y), radius, _COLOURS[number % len(_COLOURS)], outline="black")


def write_lines(picture: Image.Image, lines: Sequence[str]) -> None:
    """A line for each category, in the colour of its points; a single line is white."""
    pen, size = ImageDraw.Draw(picture), max(10, picture.height // max(20, 2 * len(lines)))
    for number, line in enumerate(lines):
        place, colour = (4, 2 + 1.2 * size * number), _COLOURS[number % len(_COLOURS)] if len(lines) > 1 else "white"
        pen.text(place, printable(line), colour, font_size=size, stroke_width=1 + size // 16, stroke_fill="black")
