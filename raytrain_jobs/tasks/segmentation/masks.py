"""Masks: read from files, and shown in colour."""

import colorsys
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from raytrain_jobs.data import images
from raytrain_jobs.data.bands import as_picture
from raytrain_jobs.data.images import opened, read_bands
from raytrain_jobs.data.shards.records import sample_evenly
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.tiff import is_tiff, tiff_info
from raytrain_jobs.errors import InputError

IGNORED = -1
"""What `data.ignore` becomes once a mask is loaded, so that 255 is free to be a class."""
COLOUR_TABLES = ("label_colors.txt", "labelmap.txt", "class_dict.csv", "colors.txt", "colors.csv")


def read_mask(path: Path, page: int | None = None) -> np.ndarray:
    """The values as stored, [H, W]: a palette's indices, and all bits. NaN is IGNORED, and black is always 0."""
    return read_mask_and_palette(path, page)[0]


def read_mask_and_palette(path: Path, page: int | None) -> tuple[np.ndarray, bytes]:
    colours = b""
    info = tiff_info(path) if is_tiff(path) else None
    if info and page is not None and len(info.pages) == 1:  # a stack that was saved as bands
        values = read_bands(path)[page]
    elif info and not info.is_picture and (info.dtype != "uint8" or info.bands == 1):
        values = np.moveaxis(read_bands(path, page or 0)[: info.bands], 0, -1)
    else:
        with _opened_at(path, page) as mask:
            colours = bytes(mask.getpalette() or []) if mask.mode in ("P", "PA") else b""
            values = np.array(ImageOps.exif_transpose(mask.convert("L") if mask.format == "JPEG" else mask))
            values = values[..., 0] if mask.mode in ("LA", "PA") else values
    if values.ndim == 3:
        if (values[..., 1:3] != values[..., :1]).any():
            fix = f"put a {COLOUR_TABLES[0]} beside its folder, with a line `R G B name` for each class"
            raise InputError(f"{path} is a colour mask; save it as the others are, or {fix}.")
        values = values[..., 0]
    if values.dtype.kind == "f":
        values = np.where(abs(values) < 2**31, values, IGNORED)
        if (values % 1 != 0).any():
            raise InputError(f"{path} has fractions in it; save it with whole numbers, whose value is the class.")
    return values.astype(np.int32), colours


@contextmanager
def _opened_at(path: Path, page: int | None) -> Iterator[Image.Image]:
    with opened(path) as mask:
        if page:
            mask.seek(tiff_info(path).pages[page][0])
        yield mask


def mode_of(path: Path) -> str:
    """Pillow's name for its kind of pixels."""
    if info := tiff_info(path) if is_tiff(path) else None:
        if not info.is_picture:
            return "I"
        if math.prod(info.size) > images.MOST_PIXELS:  # Pillow would refuse it, and data.tile reads it
            return ("RGB" if info.bands == 3 else "L") + "A" * info.has_alpha
    with opened(path) as mask:
        return "RGBA" if "transparency" in mask.info and mask.mode == "RGB" else mask.mode


def has_colours(path: Path) -> bool:
    return mode_of(path) in ("RGB", "RGBA", "P", "PA", "CMYK")


def read_colours(path: Path, page: int | None = None) -> np.ndarray:
    """Each pixel as 0xRRGGBB, [H, W]."""
    with _opened_at(path, page) as mask:
        return np.asarray(ImageOps.exif_transpose(mask).convert("RGB"), np.int32) @ np.array([2**16, 2**8, 1], np.int32)


def read_alpha(path: Path, page: int | None = None) -> np.ndarray:
    with _opened_at(path, page) as mask:
        return np.asarray(ImageOps.exif_transpose(mask).convert("RGBA").getchannel("A"), np.int32)


def is_grey(colour: int) -> bool:
    return colour == colour % 256 * 0x010101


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
    page: int | None = None
    """Of both files, for a slice of a stack."""
    more: tuple[Path, ...] = ()
    """Further masks, such as one for each object."""


def read_joined(record: MaskRecord) -> np.ndarray:
    values = read_mask(record.mask, record.page)
    for path in record.more:
        if (other := read_mask(path, record.page)).shape != values.shape:
            raise InputError(f"{path} has another size than {record.mask.name}; make them the same size.")
        values = np.maximum(values, other)
    return values


@dataclass(frozen=True)
class MaskLayout(Layout[MaskRecord]):
    class_names: list[str] | None = None
    ignore: int | None = 255
    decode: Callable[[MaskRecord], np.ndarray] = read_joined
    """A record's mask values, [H, W]. It may itself mark pixels as IGNORED."""
    depends_on: object = None
    """What else than the record's files the values follow from."""
    encoding: Literal["values", "table", "colours", "alpha", "shapes"] = "values"
    """What `decode` reads. A `table` turns colours into classes; without one, the values are the `colours`."""
    chosen_masks: str | None = None
    """The `data.masks` that was taken where the folder has several sets of masks."""

    def sample_evenly(self, count: int) -> list[MaskRecord]:
        """A few records from all over."""
        if self.is_lazy:
            return sample_evenly(max(self.splits.values(), key=len), count)
        return sample_evenly([record for records in self.splits.values() for record in records], count)


@cache
def palette(class_count: int) -> Tensor:
    """uint8 [class_count, 3]. Class 0 is black; hues follow the golden angle, so few classes look far apart."""
    hsv = ((n * 0.618 % 1, (1, 0.55)[n // 5 % 2], (1, 0.65)[n // 10 % 2]) for n in range(class_count - 1))
    shades = starmap(colorsys.hsv_to_rgb, hsv)
    return (255 * torch.tensor([(0, 0, 0), *shades])).to(torch.uint8)


def overlay(image: Tensor, mask: Tensor, class_count: int) -> Tensor:
    """uint8 [3, H, W]. Ignored pixels are white."""
    colours = torch.cat([palette(class_count), torch.full((1, 3), 255, dtype=torch.uint8)])
    return as_picture(image.cpu()) // 2 + colours[mask.cpu().long()].permute(2, 0, 1) // 2


def overlay_picture(image: Tensor, mask: Tensor, class_count: int) -> Image.Image:
    """`overlay` for a prediction. It goes by strips, to spare memory, and in NumPy, which starts no threads."""
    picture, halves = Image.new("RGB", (mask.shape[1], len(mask))), palette(class_count).numpy() // 2
    for top in range(0, len(mask), 256):
        pixels = as_picture(image[:, top : top + 256]).permute(1, 2, 0).numpy()
        picture.paste(Image.fromarray(pixels // 2 + halves.take(mask[top : top + 256].numpy(), axis=0)), (0, top))
    return picture


def mask_picture(mask: Tensor, class_count: int) -> Image.Image:
    """With a palette whose index is the class, or 16-bit grey beyond 256 classes."""
    picture = Image.fromarray(mask.cpu().numpy().astype(np.uint8 if class_count <= 256 else np.uint16, copy=False))
    if class_count <= 256:
        picture.putpalette(palette(256).numpy().tobytes())
    return picture
