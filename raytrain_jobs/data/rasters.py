"""`data.tile`: a large TIFF as windows, each of which reads like a small TIFF of its own."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

import numpy as np

from raytrain_jobs.data.cache import Piece
from raytrain_jobs.data.images import Header
from raytrain_jobs.data.parts import Part
from raytrain_jobs.data.paths import access_of, version_of
from raytrain_jobs.data.scan import image_headers
from raytrain_jobs.data.splits import Layout, R
from raytrain_jobs.data.tiff import is_tiff, tiff_info
from raytrain_jobs.data.validation import assume, checking
from raytrain_jobs.errors import InputError, explained

L = TypeVar("L", bound=Layout)
_AS_TIFF = "convert it to a tiled TIFF, as with `gdal_translate -co TILED=YES -co COMPRESS=DEFLATE`"
GEO_EXTRA = "install this package's [geo] extra"
_WINDOW_FORMAT = 2  # of those in the disk cache


def has_rasterio() -> bool:
    return find_spec("rasterio") is not None


class Window(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    def __str__(self) -> str:
        return f"y{self.top:06d}-x{self.left:06d}"


def windows(height: int, width: int, tile: int) -> list[Window]:
    """Row by row. They are as even as can be, so that no edge leaves a sliver."""

    def spans(side: int) -> Iterator[tuple[int, int]]:
        count = -(-side // tile)
        return pairwise(number * side // count for number in range(count + 1))

    return [Window(top, left, bottom, right) for (top, bottom), (left, right) in product(spans(height), spans(width))]


def in_tiles(
    layout: L, root: str, tile: int, rasters_of: Callable[[R], Sequence[Path]], cut: Callable[[R, "Tile"], R]
) -> L:
    """A record for each window of the images that are larger than a tile. `rasters_of` a record has the image first."""
    if not has_rasterio():
        raise InputError(f"data.tile reads windows with rasterio; {GEO_EXTRA}.")
    files = list(dict.fromkeys(file for of in layout.splits.values() for one in of for file in rasters_of(one)))
    headers, counts = dict(zip(files, image_headers(root, files), strict=True)), list[int]()

    def tiles(record: R) -> list[R]:
        known = {file: header for file in rasters_of(record) if (header := headers[file])}
        if len(known) < len(rasters_of(record)):  # the scan has named the fault
            return []
        if max((size := known[record.image])[:2]) <= tile:
            return [record]
        with checking(record.image, record.image):
            for file, header in known.items():
                _require_windows(file, header, record.image, size)
            counts.append(len(found := windows(size.height, size.width, tile)))
            return [cut(record, Tile(window, known)) for window in found]
        return []

    splits = {split: [one for record in of for one in tiles(record)] for split, of in layout.splits.items()}
    assume(f"{len(counts)} images are larger than data.tile, and give {sum(counts):,} samples.")
    return replace(layout, splits=splits)


def _require_windows(file: Path, header: Header, image: Path, of_image: Header) -> None:
    if not is_tiff(file):
        raise InputError(f"{file} is larger than data.tile, and only a TIFF is read in windows; {_AS_TIFF}.")
    if header.pages > 1 or header.orientation != 1:
        problem = "several pages" if header.pages > 1 else "an orientation tag"
        raise InputError(f"{file} has {problem}, and cannot be read in windows (data.tile); {_AS_TIFF}.")
    if len(tiff_info(file).pages[0]) > 1:  # GDAL would read the first alone
        fix = "save it as one page with a band for each channel, or leave out data.tile"
        raise InputError(f"{file} has a page for each channel, and cannot be read in windows (data.tile); {fix}.")
    if header[:2] != of_image[:2]:
        problem = f"{file} is {header.width} x {header.height}, but {image.name} is {of_image.width}"
        raise InputError(f"{problem} x {of_image.height}; make them the same size.")


class Tile(NamedTuple):
    """A window of a record's rasters."""

    window: Window
    headers: dict[Path, Header]

    @property
    def whole_size(self) -> tuple[int, int]:
        return next(iter(self.headers.values()))[:2]

    def of(self, raster: Path) -> Part:
        window, header = self.window, self.headers[raster]
        pixels = (window.bottom - window.top) * (window.right - window.left)
        size = pixels * (header.bands + header.has_alpha) * np.dtype(header.dtype).itemsize
        identity, limit = (*version_of(raster), *window, _WINDOW_FORMAT), access_of(raster).cache_mb
        piece = Piece("decoded", identity, size, partial(_as_small_tiff, raster, window), limit)
        return Part.of(raster, f"{window}.tif", size, piece.content, piece)


def _as_small_tiff(path: Path, window: Window) -> bytes:
    from rasterio import MemoryFile
    from rasterio.enums import ColorInterp

    with _opened(path) as raster, MemoryFile() as memory:
        pixels = raster.read(window=((window.top, window.bottom), (window.left, window.right)))
        kinds, (count, height, width) = raster.colorinterp, pixels.shape
        is_rgb = kinds[:3] == (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
        options = {"photometric": "RGB" if is_rgb else "MINISBLACK", "nodata": raster.nodata}
        with memory.open("GTiff", width, height, count, dtype=pixels.dtype, **options) as small:
            if kinds[0] == ColorInterp.palette:
                colours = raster.colormap(1)
                if (white := tiff_info(path).inverted_from) is not None:  # as Pillow reads the whole file
                    pixels, colours = white - pixels, {value: colours[white - value] for value in range(white + 1)}
                small.write_colormap(1, colours)
            small.colorinterp = kinds
            small.write(pixels)
        return memory.read()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import rasterio

    outages: list[ConnectionError] = []

    def opener(name: str, mode: str = "rb") -> IO[bytes]:
        if name != "raster.tif":  # GDAL looks for side files
            raise FileNotFoundError(name)
        return cast(IO[bytes], _Watched(path, outages))

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with (
            explained(rasterio.errors.RasterioError, f"Cannot read the image {path}", "replace or remove it"),
            rasterio.open("raster.tif", driver="GTiff", opener=opener) as raster,
        ):
            yield raster
    finally:
        if outages:
            raise outages[0]


class _Watched(AbstractContextManager):
    """A file that notes when its store is down. GDAL loses the exception, and would call the file damaged."""

    def __init__(self, path: Path, outages: list[ConnectionError]) -> None:
        self._outages = outages
        try:
            self._file = path.open("rb")
        except ConnectionError as error:
            outages.append(error)
            self._file = cast(Any, io.BytesIO())

    def read(self, size: int = -1) -> bytes:
        try:
            return b"" if self._outages else self._file.read(size)
        except ConnectionError as error:
            self._outages.append(error)
            return b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __exit__(self, *error: object) -> None:
        self._file.close()
