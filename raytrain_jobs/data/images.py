"""Decodes images as people have them."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from raytrain_jobs.data.arrays import load_array
from raytrain_jobs.data.paths import access_of
from raytrain_jobs.data.tiff import is_tiff, read_page, tiff_info
from raytrain_jobs.errors import InputError

MOST_PIXELS = 150_000_000
_FLIPPED_AXES = {1: (), 2: (-1,), 3: (-2, -1), 4: (-2,), 5: (), 6: (-1,), 7: (-2, -1), 8: (-2,)}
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
        raise _too_large(path) from None
    except ConnectionError:  # the store is down, and the image may be fine
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {path} ({cause}); replace or remove it.") from error


def _too_large(path: Path) -> InputError:
    fix = "reduce it, or cut it into tiles. For training, data.tile=1024 reads a TIFF in windows"
    return InputError(f"{path} has more than {MOST_PIXELS:,} pixels; {fix}.")


def _from_array(file: IO[bytes]) -> Image.Image:
    array = load_array(file)
    if array.dtype != np.uint8 or array.ndim != 3 or len(array) != 3:
        raise ValueError("an array must be uint8, with three channels first")
    return Image.fromarray(array.transpose(1, 2, 0))


class Header(NamedTuple):
    height: int
    width: int
    """Both as stored."""
    bands: int
    """Of a page, without transparency."""
    dtype: str
    has_alpha: bool
    pages: int
    orientation: int

    def size(self, exif: str) -> tuple[int, int]:
        is_sideways = exif != "ignore" and self.orientation > 4
        return (self.width, self.height) if is_sideways else (self.height, self.width)


def read_header(path: Path) -> Header:
    """It decodes no pixels."""
    if is_tiff(path):
        info = tiff_info(path)
        if math.prod(info.size) > MOST_PIXELS and not access_of(path).in_windows:
            raise _too_large(path)
        return Header(*info.size, info.bands, info.dtype, info.has_alpha, len(info.pages), _known(info.orientation))
    with opened(path) as image:
        bands, dtype = 1 if Image.getmodebase(image.mode) == "L" else 3, "float32" if image.mode == "F" else "uint8"
        if image.mode.startswith("I") or _has_deep_colour(image):
            dtype = "uint16"
        orientation = 1 if image.format == "TIFF" else _orientation(image)  # Pillow turns a TIFF by itself
        return Header(image.height, image.width, bands, dtype, image.mode in ("RGBA", "LA"), 1, orientation)


def _known(orientation: object) -> int:
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG" and "exif" not in image.info:  # getexif would decode the pixels
        return 1
    return _known(image.getexif().get(ExifTags.Base.Orientation))


def _has_deep_colour(image: Any) -> bool:
    """Pillow keeps only the upper 8 bits of these."""
    return image.format == "PNG" and image.mode.startswith("RGB") and ";16" in str(image.tile)


def upright_size(path: Path, exif: str = "apply") -> tuple[int, int]:
    """(height, width) after EXIF rotation, from the header alone."""
    return read_header(path).size(exif)


def read_image(path: Path, mode: str = "RGB", *, exif: str = "apply") -> Tensor:
    """uint8 [C, H, W], upright, from greyscale, palette, CMYK and 16-bit files too."""
    with opened(path) as image:
        orientation = _orientation(image) if exif == "ignore" else 1
        picture = from_pillow(image, mode)
    return picture if orientation == 1 else torch.from_numpy(as_stored(picture.numpy(), orientation))


def _turned_upright(image: Image.Image) -> Image.Image:
    """Pillow would copy one that is upright, which for a large image is the peak of memory."""
    image.load()
    return image if image.getexif().get(ExifTags.Base.Orientation, 1) == 1 else ImageOps.exif_transpose(image)


def from_pillow(image: Image.Image, mode: str = "RGB") -> Tensor:
    image = _turned_upright(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return torch.from_numpy(np.array(image if image.mode == mode else image.convert(mode))).permute(2, 0, 1)


def read_bands(path: Path, page: int = 0, exif: str = "apply") -> np.ndarray:
    """[bands, H, W] in the file's own type, with any transparency last."""
    header = read_header(path)
    if header.height * header.width > MOST_PIXELS:
        raise _too_large(path)
    if is_tiff(path) and not tiff_info(path).is_picture:
        bands = upright(read_page(path, page), header.orientation)
    else:
        with opened(path) as image:
            if _has_deep_colour(image):
                bands = upright(np.moveaxis(_decode_png(path), -1, 0), header.orientation)
            else:
                image.seek(tiff_info(path).pages[page][0] if page else 0)
                bands = bands_of(image)
    return as_stored(bands, header.orientation) if exif == "ignore" else bands


def _decode_png(path: Path) -> np.ndarray:
    try:
        return imagecodecs.png_decode(path.read_bytes())
    except imagecodecs.PngError as error:
        raise ValueError(error) from error


def bands_of(image: Image.Image) -> np.ndarray:
    """As `read_bands`."""
    image = _turned_upright(image)
    if not image.mode.startswith(("I", "F")) and image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    bands = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
    return bands.clip(0, 2**16 - 1).astype(np.uint16) if image.mode.startswith("I") else bands


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """[..., H, W], turned as an EXIF orientation says."""
    values = values.swapaxes(-1, -2) if orientation > 4 else values
    return np.ascontiguousarray(np.flip(values, _FLIPPED_AXES[orientation]))


def as_stored(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undoes `upright`."""
    return upright(values, {6: 8, 8: 6}.get(orientation, orientation))


def to_pillow(picture: Tensor) -> Image.Image:
    return Image.fromarray(picture.permute(1, 2, 0).cpu().numpy())
