"""Masks: read from files, drawn from shapes, and shown in colour."""

import colorsys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from raytrain_jobs.data.images import opened
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.errors import InputError

IGNORED = -1
"""What `data.ignore` becomes once a mask is loaded, so that 255 is free to be a class."""
COLOUR_TABLES = ("label_colors.txt", "labelmap.txt", "class_dict.csv", "colors.txt", "colors.csv")


def read_mask(path: Path) -> np.ndarray:
    """The values as stored, [H, W]: a palette's indices, and all 16 bits."""
    with opened(path) as mask:
        values = np.array(ImageOps.exif_transpose(mask.convert("L") if mask.format == "JPEG" else mask))
        if mask.mode in ("LA", "PA"):
            values = values[..., 0]
    if values.ndim == 3:
        if (values[..., :3] != values[..., :1]).any():
            fix = f"put a {COLOUR_TABLES[0]} beside its folder, with a line `R G B name` for each class"
            raise InputError(f"{path} is a colour mask; {fix}.")
        values = values[..., 0]
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        raise InputError(f"{path} has fractions in it; save it with whole numbers, whose value is the class.")
    return values.astype(np.int32)


def has_colours(path: Path) -> bool:
    with opened(path) as mask:
        return mask.mode in ("RGB", "RGBA", "P", "PA", "CMYK")


def palette_colours(path: Path, values: list[int]) -> list[list[int]]:
    """Pairs of an index and its 0xRRGGBB, for a mask with a palette."""
    with opened(path) as mask:
        colours = bytes(mask.getpalette() or []) if mask.mode in ("P", "PA") else b""
    return [[i, int.from_bytes(colours[3 * i : 3 * i + 3])] for i in values if 0 <= 3 * i < len(colours)]


def read_colours(path: Path) -> np.ndarray:
    """Each pixel as 0xRRGGBB, [H, W]."""
    with opened(path) as mask:
        return np.asarray(ImageOps.exif_transpose(mask).convert("RGB"), np.int32) @ np.array([2**16, 2**8, 1], np.int32)


def count_values(mask: np.ndarray) -> list[list[int]]:
    """Pairs of a value and its pixels. Most equal their neighbour, so counting runs is far quicker than sorting."""
    flat = mask.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, places = np.unique(flat[starts], return_inverse=True)
    return np.stack([values, np.bincount(places, np.diff(starts, append=len(flat)))], axis=1).astype(int).tolist()


@dataclass(frozen=True)
class MaskRecord:
    name: str
    image: Path
    mask: Path
    """The file that holds its labels."""


@dataclass(frozen=True)
class MaskLayout(Layout[MaskRecord]):
    class_names: list[str] | None = None
    ignore: int | None = 255
    decode: Callable[[MaskRecord], np.ndarray] = lambda record: read_mask(record.mask)
    """A record's mask values, [H, W]. It may itself mark pixels as IGNORED."""
    depends_on: object = None
    """What else than the record's files the values follow from."""


def palette(class_count: int) -> Tensor:
    """uint8 [class_count, 3]. Class 0 is black; hues follow the golden angle, so few classes look far apart."""
    hsv = ((n * 0.618 % 1, (1, 0.55)[n // 5 % 2], (1, 0.65)[n // 10 % 2]) for n in range(class_count - 1))
    shades = starmap(colorsys.hsv_to_rgb, hsv)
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
