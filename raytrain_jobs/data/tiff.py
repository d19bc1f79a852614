"""TIFF files beyond photographs: any number of bands and pages, of any type."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from raytrain_jobs.errors import InputError

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it reports odd tags, without naming the file
_GDAL_NODATA, _ORIENTATION = 42113, 274
_GEOTIFF_TAGS = (33922, 34264)  # tie points, and a matrix
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_COLOUR_SAMPLES = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.CIELAB: 3, PHOTOMETRIC.SEPARATED: 4}
_BEYOND_PILLOW = ("JPEG2000", "JPEGXL", "JPEGXR", "LERC", "PNG", "WEBP", "ZSTD", "APERIO")


def is_tiff(path: Path) -> bool:
    """By its name and its first bytes, since a renamed PNG is still a PNG. A Parquet cell has no extension."""
    if path.suffix.lower() not in (".tif", ".tiff", ""):
        return False
    try:
        with path.open("rb") as file:
            return file.read(2) in (b"II", b"MM")
    except ConnectionError:
        raise
    except OSError:  # its reader says what is wrong
        return False


@dataclass(frozen=True)
class TiffInfo:
    size: tuple[int, int]
    """As stored."""
    bands: int
    """Of a page, without transparency."""
    has_alpha: bool
    dtype: str
    pages: list[list[int]]
    """The directories of each. Microscopes give every channel its own."""
    nodata: float | None
    orientation: int
    is_picture: bool
    """Whether it is an 8-bit picture, whose palette or inks Pillow knows."""
    inverted_from: int | None
    """The highest value of a picture in which 0 is white. Pillow gives that minus the stored value."""
    is_georeferenced: bool
    software: str


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, tifffile.TiffFile(file) as tiff:
            yield tiff
    except (ConnectionError, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise InputError(f"Cannot read the image {path} ({error}); replace or remove it.") from error


def tiff_info(path: Path) -> TiffInfo:
    status = path.stat()
    return _info(path, status.st_size, status.st_mtime_ns)


@lru_cache(256)  # each slice of a stack asks again
def _info(path: Path, *version: int) -> TiffInfo:
    with _opened(path) as tiff:
        first, pages = tiff.pages.first, _pages(tiff)
        has_alpha = bool(first.extrasamples) and first.extrasamples[-1] in _ALPHA
        samples, colours = first.samplesperpixel - has_alpha, _COLOUR_SAMPLES.get(first.photometric, 1)
        is_picture = first.dtype in (np.uint8, bool) and samples == colours and len(pages[0]) == 1
        is_picture &= not COMPRESSION(first.compression).name.startswith(_BEYOND_PILLOW)
        is_grey = colours == 1 and first.photometric != PHOTOMETRIC.PALETTE
        nodata = first.tags.valueof(_GDAL_NODATA)
        return TiffInfo(
            size=(first.imagelength, first.imagewidth),
            bands=(1 if is_grey else 3) if is_picture else samples * len(pages[0]),
            has_alpha=has_alpha,
            dtype="uint8" if is_picture else first.dtype.name,
            pages=pages,
            nodata=float(str(nodata).replace(",", ".")) if nodata else None,
            orientation=int(first.tags.valueof(_ORIENTATION, 1)),
            is_picture=is_picture,
            inverted_from=2**first.bitspersample - 1
            if is_picture and first.photometric == PHOTOMETRIC.MINISWHITE
            else None,
            is_georeferenced=any(tag in first.tags for tag in _GEOTIFF_TAGS),
            software=str(first.software),
        )


def _pages(tiff: Any) -> list[list[int]]:
    """Thumbnails and overviews are no pages."""
    if not (tiff.is_imagej or tiff.is_ome):
        shape = tiff.pages.first.shape
        return [[page.index] for page in tiff.pages if page.shape == shape and not page.is_mask]
    series = tiff.series[0]
    axes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS"}
    places = np.arange(np.prod([*axes.values()], dtype=int)).reshape([*axes.values()])
    if places.size > len(tiff.pages):
        raise ValueError("it has no directory for each plane; save it as BigTIFF or in parts")
    places = np.moveaxis(places, list(axes).index("C"), -1) if "C" in axes else places
    return places.reshape(-1, axes.get("C", 1)).tolist()


def read_page(path: Path, page: int) -> np.ndarray:
    """[bands, H, W] as stored, with any transparency last."""
    directories = tiff_info(path).pages[page]
    with _opened(path) as tiff:
        # Unsqueezed, each is [planes, depth, H, W, interleaved samples].
        parts = [np.moveaxis(tiff.pages[number].asarray(squeeze=False), -1, 0) for number in directories]
        return np.concatenate([part.reshape(-1, *part.shape[-2:]) for part in parts])
