"""Decodes images as people have them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from raytrain_jobs.errors import InputError

MOST_PIXELS = 150_000_000
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS takes its place


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps the file into memory, and scrambles a rotated TIFF.
        with path.open("rb") as file, _from_array(file) if path.suffix.lower() == ".npy" else Image.open(file) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MOST_PIXELS:,} pixels; reduce it, or cut it into tiles.") from None
    except ConnectionError:  # the store is down, and the image may be fine
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {path} ({cause}); replace or remove it.") from error


def _from_array(file: IO[bytes]) -> Image.Image:
    array = np.load(file)
    if array.dtype != np.uint8 or array.ndim != 3 or len(array) != 3:
        raise ValueError("an array must be uint8, with three channels first")
    return Image.fromarray(array.transpose(1, 2, 0))


def upright_size(path: Path, exif: str = "apply") -> tuple[int, int]:
    """(height, width) after EXIF rotation, from the header alone."""
    with opened(path) as image:
        # Without this entry, getexif would decode a PNG's pixels. Pillow turns a TIFF by itself.
        has_exif = exif != "ignore" and image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.width, image.height) if sideways else (image.height, image.width)


def read_image(path: Path, mode: str = "RGB") -> Tensor:
    """uint8 [C, H, W], upright, from greyscale, palette, CMYK and 16-bit files too."""
    with opened(path) as image:
        return from_pillow(image, mode)


def from_pillow(image: Image.Image, mode: str = "RGB") -> Tensor:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return torch.from_numpy(np.array(image if image.mode == mode else image.convert(mode))).permute(2, 0, 1)


def to_pillow(picture: Tensor) -> Image.Image:
    return Image.fromarray(picture.permute(1, 2, 0).cpu().numpy())
