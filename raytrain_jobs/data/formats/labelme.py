"""LabelMe: a JSON file of shapes for each image."""

from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.listing import ImageFinder, files_below, split_in_path, stem_below
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.scan import read_each
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points, stated_size
from raytrain_jobs.errors import explained

_SHAPES_LOOKED_FOR_IN = 5


@data_format("labelme", tasks=["counting"], looks_like="a JSON file with shapes for each image", order=70)
def read_labelme(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    paths = [path for path in files_below(root) if path.suffix.lower() == ".json"]
    if config.labels or not any(map(has_shapes, paths[:_SHAPES_LOOKED_FOR_IN])):
        return None
    finder = ImageFinder(root)
    beside = {stem_below(image, root): image for image in finder.images}

    def read(path: Path) -> LabelledImage | None:
        content, split = read_json(path), split_in_path(path.parent, root)
        if not isinstance(content, dict) or "shapes" not in content:
            return None
        with explained(MALFORMED, f"{path} is not in LabelMe's format", "save it again"):
            parts = PureWindowsPath(content.get("imagePath") or path.stem).parts
            name = "/".join(part for part in parts if part != "..")
            # A renamed pair of files still holds the old name.
            image = beside.get(stem_below(path, root)) or finder.find(name, split, str(path))
            size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
            shapes = [_shape(shape) for shape in content["shapes"]]
        return LabelledImage(image.relative_to(root).as_posix(), split, image, path, size, shapes)

    found = filter(None, read_each("Reading labels", paths, read, lambda path: path))
    return ShapeLabels(list(found)).warn_of_unlabelled(finder.images)


def _shape(entry: dict[str, Any]) -> Shape:
    """A circle, a line or a mask has only its category."""
    label, kind = str(entry.get("label", "")), entry.get("shape_type") or "polygon"
    if kind in ("point", "points"):
        return Shape(label, as_points(entry["points"]))
    if kind == "rectangle":
        with suppress(*MALFORMED):  # it matters only to a task that uses boxes
            corners = as_points(entry["points"])
            return Shape(label, box=(*corners.min(axis=0).tolist(), *np.ptp(corners, axis=0).tolist()))
    return Shape(label, polygons=[entry.get("points", [])] if kind == "polygon" else [])


def has_shapes(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"shapes"' in file.read(2**16).replace(b"\0", b"")
