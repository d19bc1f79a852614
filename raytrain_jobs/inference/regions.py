"""The zones of `--regions`: read from GeoJSON or LabelMe, and laid over a map of blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.inference.georeference import LONGITUDE_LATITUDE, ONE_AT_A_TIME, Georeference

Polygon = list[list[list[float]]]
"""An outer ring of [x, y], and then any holes."""
_PIXELS = "pixels"


@dataclass(frozen=True)
class Regions:
    file: str
    zones: dict[str, list[Polygon]]
    crs: str | None
    """None is longitude and latitude on a GeoTIFF, and pixels on any other image."""

    def sums(
        self, maps: np.ndarray, block: int, size: tuple[int, ...], place: Georeference | None
    ) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each zone's name, its pixels in the image, and its share of each of `maps`, [C, h, w].

        A block's value is spread evenly over its pixels, so zones that tile an image add up to its total.
        """
        from rasterio.features import rasterize

        for name, polygons in self.zones.items():
            rings = [[self._in_pixels(np.array(ring), place) for ring in polygon] for polygon in polygons]
            corners, limits = np.concatenate([polygon[0] for polygon in rings]), np.array(size[::-1])
            first = (corners.min(axis=0).clip(0, limits) // block).astype(int)
            width, height = np.ceil(corners.max(axis=0).clip(0, limits)).astype(int) - first * block
            if min(width, height) <= 0:
                yield name, 0, np.zeros(len(maps))
                continue
            drawn = [[(ring - first * block).tolist() for ring in polygon if len(ring) > 3] for polygon in rings]
            with ONE_AT_A_TIME:
                shapes = [{"type": "Polygon", "coordinates": polygon} for polygon in drawn if polygon]
                inside = rasterize(shapes, (height, width), dtype="uint8")
            rows, columns = np.arange(0, height, block), np.arange(0, width, block)
            covered = np.add.reduceat(np.add.reduceat(inside, rows, 0, np.uint8), columns, 1, np.int64)
            left, top = first
            sides = np.minimum(block, size[0] - top * block - rows), np.minimum(block, size[1] - left * block - columns)
            values = maps[:, top : top + len(rows), left : left + len(columns)]
            yield name, int(covered.sum()), (values * covered / np.outer(*sides)).sum(axis=(1, 2))

    def _in_pixels(self, ring: np.ndarray, place: Georeference | None) -> np.ndarray:
        if self.crs == _PIXELS or not (place or self.crs):
            return ring
        if place is None:
            problem = f"{self.file} is in {self.crs}, but an input has no georeferencing"
            raise InputError(f'{problem}; give the zones in pixels, and remove the file\'s "crs".')
        if place.is_on_earth and not self.crs and (abs(ring) > [360, 90]).any():
            fix = 'export it in EPSG:4326, or name its system under "crs"'
            raise InputError(f"{place.path} is a GeoTIFF, and {self.file} is not in longitude and latitude; {fix}.")
        return place.to_pixels(ring, self.crs or LONGITUDE_LATITUDE)


def read_regions(path: Path) -> Regions:
    """Polygons of one name are one zone."""
    content, zones = read_json(path), dict[str, list[Polygon]]()
    faults, fix = (KeyError, TypeError, ValueError, AttributeError), "give polygons, as GeoJSON or LabelMe saves them"
    with explained(faults, f"Cannot read the zones of {path}", fix):
        is_labelme = "shapes" in content
        for name, polygons in _of_labelme(content) if is_labelme else _of_geojson(content):
            if not polygons or not all(polygons):
                raise ValueError(f"{name} is empty")
            zones.setdefault(name, []).extend([_closed(ring, name) for ring in polygon] for polygon in polygons)
        if not zones:
            raise ValueError("it has none")
        crs = _PIXELS if is_labelme else content.get("crs") and _coordinate_system(content["crs"]["properties"]["name"])
    return Regions(str(path), zones, crs or None)


def _coordinate_system(name: str) -> str:
    """As AUTHORITY:CODE, from that or a URN. GDAL would take any other text for a file or a URL."""
    parts = name.removeprefix("urn:ogc:def:crs:").split(":")
    if len(parts) < 2 or not (parts[0].isalpha() and parts[-1].isalnum()):
        raise ValueError(f"its crs is {name!r}, and not a code such as EPSG:32633")
    return f"{parts[0]}:{parts[-1]}"


def _of_geojson(content: dict[str, Any]) -> Iterator[tuple[str, list[Polygon]]]:
    for number, feature in enumerate(content.get("features", [content]), start=1):
        named = {key.lower(): value for key, value in (feature.get("properties") or {}).items()}
        choices = (named.get("name"), named.get("label"), named.get("id"), feature.get("id"), number)
        name, geometry = next(str(one) for one in choices if one not in (None, "")), feature.get("geometry", feature)
        if (kind := geometry and geometry["type"]) not in ("Polygon", "MultiPolygon"):
            raise ValueError(f"{name} is a {kind}")
        yield name, [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]


def _of_labelme(content: dict[str, Any]) -> Iterator[tuple[str, list[Polygon]]]:
    for shape in content["shapes"]:
        kind, points = shape.get("shape_type") or "polygon", shape["points"]
        if kind not in ("polygon", "rectangle"):
            raise ValueError(f"{shape['label']} is a {kind}")
        if kind == "rectangle" and len(points) == 2:
            (left, top), (right, bottom) = points
            points = [[left, top], [right, top], [right, bottom], [left, bottom]]
        yield str(shape["label"]), [[points]]


def _closed(ring: list[list[float]], name: str) -> list[list[float]]:
    points = [[float(x), float(y)] for x, y, *_ in ring]
    if len(points) < 3 or not (np.abs(points) < 1e9).all():
        raise ValueError(f"{name} needs three points or more, of finite numbers")
    return [*points, points[0]]
