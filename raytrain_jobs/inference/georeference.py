"""Where a GeoTIFF lies on Earth, and which of its pixels have no data."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data.tiff import is_tiff, tiff_info
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.inference.outputs import SOFTWARE

LONGITUDE_LATITUDE = "EPSG:4326"
GEO_EXTRA = "install this package's [geo] extra"
_EQUAL_AREA = "EPSG:6933"
_ROWS_READ = 512


def has_rasterio() -> bool:
    return find_spec("rasterio") is not None


def georeference_of(path: Path, config: ImageDataSection) -> tuple["Georeference | None", list[str]]:
    """With what to tell the user."""
    if not (is_tiff(path) and (tiff_info(path).is_georeferenced or path.with_suffix(".tfw").is_file())):
        return None, []
    if not has_rasterio():
        return None, [f"These masks have no georeferencing; for GeoTIFF masks, {GEO_EXTRA}."]
    if tiff_info(path).orientation != 1 and config.exif != "ignore":
        return None, [
            f"{path} is turned by its orientation tag, so its georeferencing is not used; set data.exif=ignore."
        ]
    return Georeference(path, config), []


class Georeference:
    def __init__(self, path: Path, config: ImageDataSection) -> None:
        from rasterio.transform import from_gcps

        self.path, self._config = path, config
        with self._opened() as raster:
            points, crs = raster.gcps
            self.crs, self._size = crs if points else raster.crs, raster.shape
            self._placement = {"gcps": points} if points else {"transform": raster.transform}
            # Control points give their best affine fit.
            self._to_map = np.reshape(tuple(from_gcps(points) if points else raster.transform), (3, 3))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import rasterio

        problem = f"Cannot read the georeferencing of {self.path}"
        with (
            explained(rasterio.errors.RasterioError, problem, "save it again with GDAL"),
            rasterio.open(os.fspath(self.path), driver="GTiff") as raster,
        ):
            yield raster

    def valid_pixels(self) -> np.ndarray:
        """bool [H, W]: where any band that the model uses has data."""
        valid, channels = np.empty(self._size, bool), self._config.channels
        with self._opened() as raster:
            kinds = zip(raster.indexes, raster.colorinterp, strict=True)
            bands = [band for band, kind in kinds if kind.name != "alpha"]
            bands = [band for band in bands if isinstance(channels, list) and band - 1 in channels] or bands
            for top in range(0, len(valid), _ROWS_READ):
                rows = top, min(len(valid), top + _ROWS_READ)
                values = raster.read(bands, window=(rows, (0, raster.width)), masked=True)
                is_missing = (
                    np.ma.getmaskarray(values) | ~np.isfinite(values.data) | (values.data == self._config.nodata)
                )
                valid[slice(*rows)] = ~is_missing.all(axis=0)
        return valid

    def geotiff(self, mask: np.ndarray, nodata: int, colours: Sequence[Sequence[int]], names: Sequence[str]) -> bytes:
        import rasterio

        layout = {"height": len(mask), "width": mask.shape[1], "count": 1, "dtype": mask.dtype, "nodata": nodata}
        with rasterio.MemoryFile() as file:
            with file.open(
                "GTiff", crs=self.crs, tiled=True, compress="deflate", **layout, **self._placement
            ) as raster:
                raster.write_colormap(1, dict(enumerate(map(tuple, colours))))
                raster.update_tags(TIFFTAG_SOFTWARE=SOFTWARE, **{f"class_{n}": name for n, name in enumerate(names)})
                raster.write(mask, 1)
            return file.read()

    def from_pixels(self, points: np.ndarray, crs: str = LONGITUDE_LATITUDE) -> np.ndarray:
        """[N, 2] to [N, 2]. Where the file names no coordinate system, they stay in its own units."""
        on_map = points @ self._to_map[:2, :2].T + self._to_map[:2, 2]
        return self._projected(on_map, self.crs, crs) if self.is_on_earth else on_map

    def to_pixels(self, points: np.ndarray, crs: str) -> np.ndarray:
        on_map = self._projected(points, crs, self.crs) if self.is_on_earth else points
        return (on_map - self._to_map[:2, 2]) @ np.linalg.inv(self._to_map[:2, :2]).T

    @property
    def is_on_earth(self) -> bool:
        return bool(self.crs and (self.crs.is_projected or self.crs.is_geographic))

    def _projected(self, points: np.ndarray, source: Any, target: Any) -> np.ndarray:
        from rasterio.warp import transform

        try:
            return np.transpose(transform(source, target, *points.T.tolist()))
        except Exception as error:  # GDAL's errors have no public base
            problem = f"For {self.path}, coordinates cannot be converted from {source} to {target} ({error})"
            raise InputError(f"{problem}; check those coordinate systems.") from error

    def square_metres(self) -> np.ndarray | None:
        """[H]: the ground that a pixel of each row covers."""
        if not self.is_on_earth:
            return None
        middles = np.stack([np.full(self._size[0], self._size[1] / 2), np.arange(self._size[0])], axis=1)
        corners = [self.from_pixels(middles + step, _EQUAL_AREA) for step in ((0, 0), (1, 0), (0, 1))]
        ground = abs(np.linalg.det(np.stack(corners[1:], axis=1) - corners[0][:, None]))
        if self.crs.is_projected:  # a national or UTM grid's own figure is the expected one; Web Mercator's is far off
            on_grid = abs(np.linalg.det(self._to_map[:2, :2])) * self.crs.linear_units_factor[1] ** 2
            return np.full_like(ground, on_grid) if np.allclose(ground, on_grid, rtol=0.01, atol=0) else ground
        return ground
