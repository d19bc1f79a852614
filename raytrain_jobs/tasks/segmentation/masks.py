"""Reads mask files."""

from pathlib import Path

import numpy as np
from PIL import ImageOps

from raytrain_jobs.errors import InputError
from raytrain_jobs.vision.images import opened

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
            raise InputError(
                f"{path} is a colour mask; put a {COLOUR_TABLES[0]} beside its folder, "
                "with a line `R G B name` for each class."
            )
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
    return [
        [value, int.from_bytes(colours[3 * value : 3 * value + 3])] for value in values if 0 <= 3 * value < len(colours)
    ]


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
