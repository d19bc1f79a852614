"""Masks: read from files, drawn from shapes, and shown in colour."""

import colorsys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from torch import Tensor

from raytrain_jobs.data.images import opened, upright_size
from raytrain_jobs.data.shapes import Shape, ShapeLabels
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.validation import assume
from raytrain_jobs.errors import InputError, explained

IGNORED = -1
"""What `data.ignore` becomes once a mask is loaded, so that 255 is free to be a class."""
_FARTHEST_VERTEX = 4  # in image sides; the rasteriser's memory follows a polygon's outline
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


def from_shapes(labels: ShapeLabels) -> MaskLayout:
    """Each image's shapes are painted into one mask when it is loaded."""
    used = sorted({shape.category for entry in labels.images for shape in entry.shapes})
    names, splits = list(dict.fromkeys(["background", *(labels.categories or used)])), labels.by_split()
    entries = {(entry.file, entry.name): entry for entry in labels.images}
    assume("What no annotation covers is background, crowds count as their class, and small shapes cover large ones.")

    def decode(record: MaskRecord) -> np.ndarray:
        entry, size, shapes = entries[record.mask, record.name], upright_size(record.image), []
        if entry.size not in (None, size):
            problem = f"{entry.file} gives {entry.name} the height and width {entry.size}, but it has {size}"
            raise InputError(f"{problem}; label it as it is now.")
        for shape in entry.shapes:
            problem = f"{entry.file}, annotation {shape.id} of {entry.name}, has no usable segmentation"
            with explained((KeyError, TypeError, ValueError, OverflowError), problem, "correct or remove it"):
                shapes.append((_run_lengths(shape, *size), names.index(shape.category)))
        mask = np.zeros(size, np.int32, order="F")
        for runs, label in sorted(shapes, key=lambda shape: (-sum(shape[0][1::2]), shape[1])):
            mask.ravel(order="F")[np.repeat(np.arange(len(runs)) % 2 == 1, runs)] = label
        return np.ascontiguousarray(mask)

    records = {split: [MaskRecord(one.name, one.image, one.file) for one in images] for split, images in splits.items()}
    return MaskLayout(records, names, ignore=None, decode=decode, depends_on=names)


def _run_lengths(shape: Shape, height: int, width: int) -> list[int]:
    """Column by column, starting with the background."""
    if (encoded := shape.run_lengths) is None:
        if not (polygons := [np.array(polygon, np.float64).reshape(-1, 2) for polygon in shape.polygons]):
            raise ValueError("it is empty, as in an export of boxes")
        if not all((abs(polygon) <= _FARTHEST_VERTEX * max(height, width)).all() for polygon in polygons):
            raise ValueError("a vertex lies far outside the image")
        if not (areas := [polygon.ravel().tolist() for polygon in polygons if len(polygon) >= 3]):
            return [height * width]
        encoded = coco_masks.merge(coco_masks.frPyObjects(areas, height, width))
    counts = encoded["counts"]
    runs = decode_runs(counts) if isinstance(counts, str | bytes) else [int(count) for count in counts]
    if list(encoded["size"]) != [height, width] or sum(runs) != height * width or min(runs) < 0:
        raise ValueError("its run lengths do not fill the image")
    return runs


def decode_runs(text: str | bytes) -> list[int]:
    """COCO's string form. pycocotools decodes it in C without checking it."""
    runs: list[int] = []
    value = shift = 0
    for character in text.encode() if isinstance(text, str) else text:
        group = character - 48
        if not 0 <= group < 64 or shift > 60:
            raise ValueError("its run lengths are damaged")
        value, shift = value | (group & 31) << shift, shift + 5
        if not group & 32:
            runs.append(value - (1 << shift if group & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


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
