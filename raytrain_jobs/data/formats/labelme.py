"""LabelMe: a JSON file of shapes for each image."""

from base64 import b64decode
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data import shapes
from raytrain_jobs.data.cache import cache_entry, fill_once
from raytrain_jobs.data.label_files import some_of, starts_with, warn_of_namesakes
from raytrain_jobs.data.listing import ImageFinder, label_files, name_below, split_in_path, split_named, stem_below
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.scan import read_each
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points, stated_size
from raytrain_jobs.data.validation import assume, checking, warn
from raytrain_jobs.errors import explained

_LOOKS_LIKE, _KEYS = "a JSON file with shapes for each image", ["images", "labels"]
_SHAPES_LOOKED_FOR_IN = 5
_LINE_WIDTH = 10  # as in LabelMe's own masks


class _File(NamedTuple):
    image_name: str
    size: shapes.Size | None
    objects: list[Shape]
    holds_image: bool
    has_groups: bool


@data_format("labelme", tasks=["counting"], looks_like=_LOOKS_LIKE, keys=_KEYS, order=70)
def read_points(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    return _read(root, config, is_late=config.format == "labelme")


@data_format("labelme", tasks=["segmentation"], looks_like=_LOOKS_LIKE, keys=_KEYS, order=LATER + 70)
def read_outlines(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    return _read(root, config, is_late=True, is_for_masks=True)


def _read(root: Path, config: ImageDataSection, is_late: bool, is_for_masks: bool = False) -> ShapeLabels | None:
    """Unless it `is_late`, other formats have yet to be tried, and only the first files tell.

    Counting's job files rely on the label files' folders alone giving the splits.
    """
    paths = label_files(root, config.labels, ".json", depth=30)
    marks = rb'"(shapes|imageData)"' if config.reading > 1 else rb'"shapes"'  # early versions put the image first
    if not any(starts_with(path, marks) for path in [*paths[:_SHAPES_LOOKED_FOR_IN], *some_of(paths * is_late)]):
        return None
    finder, found, grouped = ImageFinder(root, config.images), [], []
    warn_of_namesakes(finder.images, paths, root, "the last is taken")
    beside = {stem_below(image, root): image for image in finder.images}
    for path, content in zip(paths, read_each("Reading labels", paths, _parse, lambda path: path), strict=True):
        if content is None:
            continue
        split, name = split_in_path(path.parent, root), name_below(path, root)
        grouped += [path] * content.has_groups
        if content.holds_image and not finder.images:
            assume("There are no image files, so the images inside the label files are used.")
            with checking(path, sample=path):
                found.append(LabelledImage(name, split, _unpacked(path), path, content.size, content.objects))
        # A renamed pair of files still holds the old name.
        elif image := beside.get(stem_below(path, root)) or finder.locate(content.image_name, split, str(path), path):
            if not split_named(name_below(path.parent, root)) and (other := split_in_path(image.parent, root)) != split:
                split = other if is_for_masks else split
                if not is_for_masks:
                    assume(f"The images in {other} folders are trained on, as their label files lie in no such folder.")
            found.append(LabelledImage(name_below(image, root), split, image, path, content.size, content.objects))
    if not is_for_masks:
        warn("Outlines that share a group_id count one each; keep one outline or a point for an object", grouped)
    return ShapeLabels(found).warn_of_unlabelled(finder.images)


def _parse(path: Path) -> _File | None:
    if not isinstance(content := read_json(path), dict) or "shapes" not in content:
        return None
    with explained(MALFORMED, f"{path} is not in LabelMe's format", "save it again"):
        name = "/".join(part for part in PureWindowsPath(content.get("imagePath") or path.stem).parts if part != "..")
        size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
        objects = [_shape(shape) for shape in content["shapes"]]
        ids = (str(shape.get("group_id")) for shape in content["shapes"])
        groups = [
            (one.category, group) for one, group in zip(objects, ids, strict=True) if one.has_area and group != "None"
        ]
        return _File(name, size, objects, bool(content.get("imageData")), len(set(groups)) < len(groups))


def _unpacked(path: Path) -> Path:
    status = path.stat()
    image = cache_entry("labelme", str(path), status.st_size, status.st_mtime_ns).with_suffix(".png")
    with explained((*MALFORMED, OSError), f"Cannot unpack the image in {path}", "put the image beside it"):
        fill_once(image, image.is_file, lambda file: file.write_bytes(b64decode(read_json(path)["imageData"])))
    return image


def _shape(entry: dict[str, Any]) -> Shape:
    label, kind = str(entry.get("label", "")), entry.get("shape_type") or "polygon"
    if kind in ("point", "points"):
        return Shape(label, as_points(entry["points"]))
    try:
        return _area(label, kind, as_points(entry["points"]), entry.get("mask", ""))
    except MALFORMED as error:
        return Shape(label, problem=f"its {kind} is damaged: {error}")


def _area(label: str, kind: str, points: np.ndarray, mask: str) -> Shape:
    if kind in ("polygon", "rotation", "oriented_rectangle", "quadrilateral"):  # its forks add the last three
        return Shape(label, polygons=[points])
    box = shapes.extent(points)

    def line(size: shapes.Size) -> np.ndarray:
        ImageDraw.Draw(picture := Image.new("1", size[::-1])).line(points.ravel().tolist(), 1, _LINE_WIDTH)
        return np.asarray(picture) > 0

    def patch(size: shapes.Size) -> np.ndarray:
        return shapes.placed(shapes.embedded_mask(mask), int(box[0]), int(box[1]), size)

    if kind == "circle":
        centre, rim = points
        return shapes.ellipse(label, centre, np.hypot(*(rim - centre)))
    if kind == "mask":  # its corners are its first and last pixel
        return Shape(label, box=(box[0], box[1], box[2] + 1, box[3] + 1), pixels=patch)
    if kind in ("line", "linestrip"):
        return Shape(label, box=box, pixels=line)
    return Shape(label, box=box) if kind == "rectangle" else Shape(label, problem=f"the shape_type {kind!r} is unknown")
