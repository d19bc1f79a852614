"""Where a GeoTIFF lies on Earth, and which of its pixels have no data."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data.bands import missing_pixels
from raytrain_jobs.data.rasters import GEO_EXTRA, has_rasterio
from raytrain_jobs.data.tiff import is_tiff, tiff_info
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.inference.outputs import signature

LONGITUDE_LATITUDE = "EPSG:4326"
_EQUAL_AREA = "EPSG:6933"
ONE_AT_A_TIME = threading.Lock()
"""For `rasterio.features`, which changes the warning filters in a way that is not safe in threads."""


def side_files(path: Path) -> list[Path]:
    """Those that GDAL reads with a TIFF. It sees none in a bucket, since it gets a copy of the one file."""
    names = (f"{path.stem}.tfw", f"{path.name}.aux.xml", f"{path.name}.msk")
    is_read = path.suffix.lower() in (".tif", ".tiff") and "://" not in str(path)
    return [file for name in names if is_read and os.path.isfile(file := path.with_name(name))]  # noqa: PTH113 (never raises)


def georeference_of(path: Path, config: ImageDataSection) -> tuple["Georeference | None", list[str]]:
    """With what to tell the user."""
    if not (is_tiff(path) and (tiff_info(path).is_georeferenced or path.with_suffix(".tfw") in side_files(path))):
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
        from rasterio.crs import CRS
        from rasterio.transform import from_gcps

        self.path, self._config, self._bounds = path, config, dict[str, np.ndarray]()
        with self._opened() as raster:
            points, crs = raster.gcps
            self.crs, self._size = (crs or CRS()) if points else raster.crs, raster.shape
            self._placement = {"gcps": points} if points else {"transform": raster.transform}
            # Control points give their best affine fit.
            self._to_map = np.reshape(tuple(from_gcps(points) if points else raster.transform), (3, 3))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import rasterio

        problem = f"Cannot read the georeferencing of {self.path}"
        with (
            explained(Exception, problem, "save it again with GDAL, under a UTF-8 name"),  # no common base
            rasterio.open(os.fspath(self.path), driver="GTiff") as raster,
        ):
            yield raster

    def missing_pixels(self, page: int | None) -> np.ndarray:
        """bool [H, W]: where the file's mask or alpha says so, or no band that the model uses has data."""
        with self._opened() as raster:
            missing, flags = (
                missing_pixels(self.path, page, self._config),
                {one.name for one in raster.mask_flag_enums[0]},
            )
            # GDAL calls the fourth band of many a file alpha, also where it is infrared.
            uses_last = isinstance(channels := self._config.channels, list) and raster.count - 1 in channels
            if "per_dataset" in flags and not ("alpha" in flags and uses_last):
                missing |= raster.read_masks(1) == 0
        return missing

    def geotiff(self, mask: np.ndarray, nodata: int, colours: Sequence[Sequence[int]], names: Sequence[str]) -> bytes:
        import rasterio

        layout = {"height": len(mask), "width": mask.shape[1], "count": 1, "dtype": mask.dtype, "nodata": nodata}
        with rasterio.MemoryFile() as file:
            with file.open(
                "GTiff", crs=self.crs, tiled=True, compress="deflate", **layout, **self._placement
            ) as raster:
                raster.write_colormap(1, dict(enumerate(map(tuple, colours))))
                raster.update_tags(
                    TIFFTAG_SOFTWARE=signature(mask), **{f"class_{n}": name for n, name in enumerate(names)}
                )
                raster.write(mask, 1)
            return file.read()

    def from_pixels(self, points: np.ndarray, crs: str = LONGITUDE_LATITUDE) -> np.ndarray:
        """[N, 2] to [N, 2]. Where the file names no coordinate system, they stay in its own units."""
        on_map = points @ self._to_map[:2, :2].T + self._to_map[:2, 2]
        return self._projected(on_map, self.crs, crs) if self.is_on_earth else on_map

    def to_pixels(self, ring: np.ndarray, crs: str) -> np.ndarray:
        """The part of a closed ring that is near the image. Its edges are straight in `crs`, and may bend here."""
        if crs not in self._bounds:
            steps = np.linspace(-0.05, 1.05, 12)
            around = self.from_pixels(np.array(list(product(steps, steps))) * self._size[::-1], crs)
            self._bounds[crs] = np.array([around.min(axis=0), around.max(axis=0)])
        points = _clipped(ring, *self._bounds[crs])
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


def _clipped(ring: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """What lies outside the box is moved onto its sides, and no edge is longer than a small part of it."""
    starts, steps = ring[:-1], np.diff(ring, axis=0)
    with np.errstate(all="ignore"):
        crossings = np.nan_to_num(np.hstack([0 * starts[:, :1], (low - starts) / steps, (high - starts) / steps]))
    points = starts[:, None] + np.sort(crossings.clip(0, 1))[..., None] * steps[:, None]
    points = np.vstack([points.reshape(-1, 2), ring[:1]]).clip(low, high)
    along = np.cumsum([0, *abs(np.diff(points, axis=0) / (high - low)).sum(axis=1)])
    places = np.union1d(along, np.arange(0, along[-1], 1 / 32))
    return np.stack([np.interp(places, along, axis) for axis in points.T], axis=1)
