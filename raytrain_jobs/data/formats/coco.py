"""COCO's JSON files."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.listing import ImageFinder, label_files, split_in_path
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points
from raytrain_jobs.data.validation import assume, checking, fault
from raytrain_jobs.errors import InputError, explained, name_some

_ShapeOf = Callable[[str, dict[str, Any]], Shape]


@data_format("coco", tasks=["segmentation"], looks_like="a JSON file of outlines", keys=["labels"], order=80)
def read_outlines(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    return _read(root, config.labels, {"segmentation"}, _outline)


@data_format("coco", tasks=["counting"], looks_like="a JSON file with keypoints or boxes", keys=["labels"], order=80)
def read_keypoints(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    if labels := _read(root, config.labels, {"keypoints", "bbox"}, _keypoint_or_box):
        assume("Each annotation is one point: its first labelled keypoint, or else the centre of its box.")
    return labels


def _outline(category: str, annotation: dict[str, Any]) -> Shape:
    given = annotation.get("segmentation") or []
    if isinstance(given, list):
        return Shape(category, polygons=given, id=annotation.get("id"))
    return Shape(category, run_lengths=given, id=annotation.get("id"))


def _keypoint_or_box(category: str, annotation: dict[str, Any]) -> Shape:
    keypoints = np.array(annotation.get("keypoints") or [], np.float32).reshape(-1, 3)
    if len(labelled := keypoints[keypoints[:, 2] > 0]) or (len(keypoints) and not annotation.get("bbox")):
        return Shape(category, as_points(labelled[:1, :2]))
    left, top, width, height = map(float, annotation["bbox"])
    if not math.isfinite(left + top + width + height):
        raise ValueError("its box is not four numbers")
    return Shape(category, box=(left, top, width, height))


def _read(root: Path, chosen: list[str] | None, fields: set[str], shape_of: _ShapeOf) -> ShapeLabels | None:
    """Reads the files whose annotations have one of `fields`. Of several for a split, one named `instances` wins."""
    by_split: dict[str, list[Path]] = defaultdict(list)
    for path in label_files(root, chosen, ".json"):
        by_split[split_in_path(path, root)].append(path)
    contents: dict[Path, dict[str, Any]] = {}
    for paths in by_split.values():
        named = [path for path in paths if "instances" in path.name.lower() and not chosen]
        usable = {path: content for path in named or paths if (content := _content(path, fields))}
        if len(usable) > 1 and not chosen:
            names = name_some([path.relative_to(root).as_posix() for path in usable])
            raise InputError(f"{root} has several COCO files for one split ({names}); name yours in data.labels.")
        contents |= usable
    if not contents:
        return None
    finder, images, categories = ImageFinder(root), list[LabelledImage](), list[str]()
    for path, content in sorted(contents.items(), key=lambda item: split_in_path(item[0], root) != "train"):
        with explained(MALFORMED, f"{path} is not in COCO's format", "export it again"):
            by_id = {one["id"]: str(one["name"]) for one in sorted(content["categories"], key=lambda one: one["id"])}
            categories += by_id.values()
            shapes, split = _by_image(path, content, by_id, shape_of), split_in_path(path, root)
            for entry in content["images"]:
                with checking(path):
                    image = finder.find(str(entry["file_name"]), split, str(path))
                    size = (int(entry["height"]), int(entry["width"])) if entry.get("height") else None
                    name = image.relative_to(root).as_posix()
                    images.append(LabelledImage(name, split, image, path, size, shapes[entry["id"]]))
    folders, labels = {entry.image.parent for entry in images}, ShapeLabels(images, [*dict.fromkeys(categories)], True)
    return labels.warn_of_unlabelled([image for image in finder.images if image.parent in folders])


def _content(path: Path, fields: set[str]) -> dict[str, Any] | None:
    content = read_json(path)
    annotations = content.get("annotations") if isinstance(content, dict) and "images" in content else None
    is_usable = isinstance(annotations, list) and any(isinstance(a, dict) and a.keys() & fields for a in annotations)
    return content if is_usable else None


def _by_image(path: Path, content: dict[str, Any], names: dict[int, str], shape_of: _ShapeOf) -> dict[int, list[Shape]]:
    shapes: dict[int, list[Shape]] = {entry["id"]: [] for entry in content["images"]}
    if len(shapes) < len(content["images"]):
        fault(path, f"{path} gives two images the same id; number them apart.")
    for annotation in content["annotations"]:
        where = f"{path}, annotation {annotation.get('id')},"
        if annotation["image_id"] not in shapes or annotation["category_id"] not in names:
            fault(path, f"{where} names an image or category that is not listed; add it.")
            continue
        try:
            shapes[annotation["image_id"]].append(shape_of(names[annotation["category_id"]], annotation))
        except MALFORMED as error:
            fault(path, f"{where} has no keypoint or box ({error!r}); correct it.")
    return shapes
