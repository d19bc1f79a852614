"""Finds, reads and writes images as people have them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from torch import Tensor

from raytrain_jobs.errors import InputError

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
_SOFTWARE = "raytrain-jobs"


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_images(folder: Path) -> list[Path]:
    """Every image below a folder, in an order that is the same on any system."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [Path(parent, name) for name in files if not is_hidden(name)]
    return sorted((path for path in found if path.suffix.lower() in IMAGE_SUFFIXES), key=Path.as_posix)


def by_stem(paths: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Names files by their path below `folder`, without the extension."""
    named: dict[str, Path] = {}
    for path in paths:
        name = path.relative_to(folder).with_suffix("").as_posix()
        if named.setdefault(name, path) != path:
            raise InputError(f"{named[name]} and {path.name} differ only in their extension; rename or remove one.")
    return named


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps the file into memory, and scrambles a rotated TIFF.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path} ({error}); replace or remove it.") from error


def upright_size(path: Path) -> tuple[int, int]:
    """(height, width) after EXIF rotation, from the header alone."""
    with opened(path) as image:
        # Without this entry, getexif would decode a PNG's pixels. Pillow turns a TIFF by itself.
        has_exif = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.width, image.height) if sideways else (image.height, image.width)


def read_image(path: Path, mode: str = "RGB") -> Tensor:
    """uint8 [C, H, W], upright, from greyscale, palette, CMYK and 16-bit files too."""
    with opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # Pillow would clip these at 255
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        return torch.from_numpy(np.array(image.convert(mode))).permute(2, 0, 1)


def to_pillow(picture: Tensor) -> Image.Image:
    return Image.fromarray(picture.permute(1, 2, 0).cpu().numpy())


def _is_prediction(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == _SOFTWARE or image.info.get("comment") == _SOFTWARE.encode()
    except OSError:
        return path.stat().st_size == 0


def refuse_to_overwrite(paths: Iterable[Path]) -> None:
    """Earlier predictions may be replaced; photographs and labels may not."""
    for path in paths:
        if path.exists() and not _is_prediction(path):
            raise InputError(f"{path} exists and is not an earlier prediction; choose another --out.")


def write_prediction(image: Image.Image, path: Path, **options: Any) -> None:
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", _SOFTWARE)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, pnginfo=signature, comment=_SOFTWARE, **options)  # one is for PNG, and one for GIF


def images_to_predict(source: Path, out: Path) -> dict[str, Path]:
    """The images of a file or folder by name. Sub-folders stay apart, and earlier output is left out."""
    if source.is_file():
        return {source.stem: source}
    out = out.resolve()
    paths = [path for path in find_images(source) if not (path.resolve().is_relative_to(out) and _is_prediction(path))]
    if not paths:
        raise InputError(f"{source} holds no images; give an image, or a folder of PNG or JPEG files.")
    return by_stem(paths, source)
