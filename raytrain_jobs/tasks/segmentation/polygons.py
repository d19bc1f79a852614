"""A predicted mask as GeoJSON or COCO polygons, which follow the pixels' edges, and as each class's area."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raytrain_jobs.inference.georeference import ONE_AT_A_TIME, Georeference
from raytrain_jobs.inference.outputs import signed_geojson
from raytrain_jobs.inference.tables import Table


class Patch(NamedTuple):
    """Pixels of one class that are joined by their sides."""

    class_index: int
    rings: list[np.ndarray]
    """Each [N, 2] and closed: the outline, and then any holes."""

    @property
    def pixels(self) -> int:
        outline, *holes = (abs(_signed_area(ring)) for ring in self.rings)
        return round(outline - sum(holes))


def _signed_area(ring: np.ndarray) -> float:
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def find_patches(mask: np.ndarray, class_count: int) -> list[Patch]:
    """Higher values are no data."""
    from rasterio.features import shapes

    with ONE_AT_A_TIME:
        found = list(shapes(mask, mask < class_count))
    return [Patch(int(index), [np.array(ring, int) for ring in shape["coordinates"]]) for shape, index in found]


def area_rows(mask: np.ndarray, names: Sequence[str], place: Georeference | None = None) -> list[dict[str, Any]]:
    by_row = np.array([np.bincount(row, minlength=len(names))[: len(names)] for row in mask])
    pixels, ground = by_row.sum(axis=0), place.square_metres() if place else None
    columns = {"class": names, "pixels": pixels.tolist(), "share": (pixels / max(1, pixels.sum())).round(6).tolist()}
    columns |= {} if ground is None else {"square_metres": (ground @ by_row).round(4).tolist()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def geojson_bytes(patches: list[Patch], names: Sequence[str], place: Georeference | None) -> bytes:
    rings = [ring for patch in patches for ring in patch.rings]
    if place and rings:  # in one call, since each builds a transformation
        ends = np.cumsum([len(ring) for ring in rings])
        rings = np.split(place.from_pixels(np.concatenate(rings)).round(9), ends[:-1])
    features, placed = [], iter(rings)
    for patch in patches:
        own = [next(placed) for _ in patch.rings]
        # RFC 7946: an outline runs counterclockwise, and a hole the other way.
        turned = [ring[:: 1 if (_signed_area(ring) > 0) == (n == 0) else -1].tolist() for n, ring in enumerate(own)]
        properties = {"class": names[patch.class_index], "class_index": patch.class_index, "pixels": patch.pixels}
        geometry = {"type": "Polygon", "coordinates": turned}
        features.append({"type": "Feature", "properties": properties, "geometry": geometry})
    return signed_geojson(json.dumps(features).encode())


def coco_rows(patches: list[Patch], names: Sequence[str], size: tuple[int, ...]) -> list[dict[str, Any]]:
    """For `CocoTable`. A COCO polygon has no holes, so each is joined to the outline by a cut of no width."""
    annotations = []
    for patch in patches:
        outline, *holes = patch.rings
        joined = np.concatenate([outline, *(part for hole in holes for part in (hole, outline[:1]))])
        box = [*outline.min(axis=0).tolist(), *np.ptp(outline, axis=0).tolist()]
        shape = {"segmentation": [joined[:-1].ravel().tolist()], "area": patch.pixels, "bbox": box, "iscrowd": 0}
        annotations.append(shape | {"category_id": patch.class_index})
    return [{"height": size[0], "width": size[1], "classes": list(names), "annotations": annotations}]


class CocoTable(Table):
    """One COCO file for all images. Its ids count from 1, and are given anew each time that it is written."""

    def key(self, image: str) -> str:
        return image

    def as_part(self, image: str, rows: list[dict[str, Any]]) -> Any:
        return rows[0]

    def parse(self, text: str) -> None:
        content = json.loads(text)
        classes = [category["name"] for category in content["categories"]]
        images = [image | {"classes": classes, "annotations": []} for image in content["images"]]
        for one in content["annotations"]:
            images[one["image_id"] - 1]["annotations"].append(one | {"category_id": one["category_id"] - 1})
        self.parts = {image["file_name"]: [image] for image in images}

    def text(self) -> str:
        ids, images, annotations = dict[str, int](), [], list[dict[str, Any]]()
        for number, (file, (part,)) in enumerate(sorted(self.parts.items()), start=1):
            own_ids = [ids.setdefault(name, len(ids) + 1) for name in part["classes"]]
            images.append({"id": number, "file_name": file, "height": part["height"], "width": part["width"]})
            for one in part["annotations"]:
                links = {"id": len(annotations) + 1, "image_id": number, "category_id": own_ids[one["category_id"]]}
                annotations.append(one | links)
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        return json.dumps({"info": {}, "images": images, "categories": categories, "annotations": annotations})
