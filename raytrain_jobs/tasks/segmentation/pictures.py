"""Colours masks, and draws them over their images."""

import colorsys

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def palette(class_count: int) -> Tensor:
    """uint8 [class_count, 3]. Class 0 is black; hues follow the golden angle, so few classes look far apart."""
    shades = [
        colorsys.hsv_to_rgb(index * 0.618 % 1, (1, 0.55)[index // 5 % 2], (1, 0.65)[index // 10 % 2])
        for index in range(class_count - 1)
    ]
    return (255 * torch.tensor([(0, 0, 0), *shades])).to(torch.uint8)


def overlay(image: Tensor, mask: Tensor, class_count: int) -> Tensor:
    """uint8 [3, H, W]. Ignored pixels are white."""
    colours = torch.cat([palette(class_count), torch.full((1, 3), 255, dtype=torch.uint8)])
    return image.cpu() // 2 + colours[mask.cpu().long()].permute(2, 0, 1) // 2


def mask_picture(mask: Tensor, class_count: int) -> Image.Image:
    """With a palette whose index is the class, or 16-bit grey beyond 256 classes."""
    picture = Image.fromarray(mask.cpu().numpy().astype(np.uint8 if class_count <= 256 else np.uint16))
    if class_count <= 256:
        picture.putpalette(palette(256).flatten().tolist())
    return picture
