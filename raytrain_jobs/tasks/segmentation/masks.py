"""Reads, checks, colours and writes masks."""

import colorsys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from raytrain_jobs.errors import InputError
from raytrain_jobs.vision.images import opened, upright_size, write_prediction

IGNORED = -1
"""What `data.ignore` becomes once a mask is loaded, so that 255 is free to be a class."""


def read_mask(path: Path, image_path: Path) -> np.ndarray:
    """The values as stored, [H, W]: a palette's indices, and all 16 bits."""
    with opened(path) as mask:
        if mask.format == "JPEG":
            raise InputError(f"{path} is a JPEG, whose compression invents labels; export the masks as PNG.")
        values = np.array(ImageOps.exif_transpose(mask))
        if mask.mode in ("LA", "PA"):
            values = values[..., 0]
    if values.ndim == 3:
        if (values[..., :3] != values[..., :1]).any():
            raise InputError(f"{path} is a colour mask; save it with one channel, whose value is the class.")
        values = values[..., 0]
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise InputError(f"{path} has fractions in it; save it with whole numbers, whose value is the class.")
    if values.shape != (size := upright_size(image_path)):
        raise InputError(
            f"{path} is {values.shape[1]} x {values.shape[0]}, but {image_path.name} is {size[1]} x {size[0]} "
            "(after any EXIF rotation); make them the same size."
        )
    return values.astype(np.int32)


def distinct_values(mask: np.ndarray) -> set[int]:
    # Most pixels equal their neighbour, so this is far quicker than sorting them all.
    flat = mask.ravel()
    return {int(flat[0]), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}


def check_values(values: set[int], path: Path, class_count: int, ignore: object) -> None:
    if stray := sorted(value for value in values if not 0 <= value < class_count and value != ignore):
        raise InputError(
            f"{path} has the value {stray[0]}, which is neither one of the {class_count} classes "
            f"(0 to {class_count - 1}) nor data.ignore ({ignore}); correct the mask, data.classes or data.ignore."
        )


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
    return image.cpu() // 2 + colours[mask.cpu()].permute(2, 0, 1) // 2


def write_mask(mask: Tensor, class_count: int, path: Path) -> None:
    """A palette PNG whose index is the class, or 16-bit grey beyond 256 classes."""
    picture = Image.fromarray(mask.cpu().numpy().astype(np.uint8 if class_count <= 256 else np.uint16))
    if class_count <= 256:
        picture.putpalette(palette(256).flatten().tolist())
    write_prediction(picture, path)
