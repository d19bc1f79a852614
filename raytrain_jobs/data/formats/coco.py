"""COCO's JSON files, also as other tools spell them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.label_files import starts_with
from raytrain_jobs.data.listing import ImageFinder, label_files, name_below, split_in_path, split_named
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.shapes import MALFORMED, Box, LabelledImage, Shape, ShapeLabels, as_points, stated_size
from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import InputError, explained, name_some

_Json = dict[str, Any]
_ShapeOf = Callable[[str, _Json], Shape]
_KEYS = ["images", "labels"]
_NAME_FIELDS = ("file_name", "filename", "file", "name", "path", "coco_url")


@data_format("coco", tasks=["segmentation"], looks_like="a JSON file of outlines", keys=_KEYS, order=80)
def read_outlines(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    contents = _contents(root, config, {"segmentation"})
    if not contents and config.format == "coco":
        return read_boxes(root, config)
    return _read(root, config, contents, partial(_outline, is_loose=config.reading > 1))


@data_format("coco_boxes", tasks=["segmentation"], looks_like="a JSON file of boxes", keys=_KEYS, order=LATER + 500)
def read_boxes(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    return _read(root, config, _contents(root, config, {"bbox"}), _outline)


@data_format("coco", tasks=["counting"], looks_like="a JSON file with keypoints or boxes", keys=_KEYS, order=80)
def read_keypoints(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    fields = {"keypoints", "bbox", *(["point", "points", "segmentation"] if config.reading > 1 else [])}
    return _read(root, config, _contents(root, config, fields, {"keypoints", "bbox"}), _keypoints_or_box)


def _box(annotation: _Json) -> Box | None:
    """None unless it is four numbers."""
    try:
        left, top, width, height = map(float, annotation["bbox"])
    except MALFORMED:
        return None
    return (left, top, width, height) if math.isfinite(left + top + width + height) else None


def _outline(category: str, annotation: _Json, is_loose: bool = True) -> Shape:
    given, shape = annotation.get("segmentation") or [], partial(Shape, category, id=annotation.get("id"))
    if is_loose and isinstance(given, list) and given:
        if len(given) == 1 and isinstance(given[0], dict):
            given = given[0]
        elif not isinstance(given[0], list) or all(isinstance(part, list) and len(part) == 2 for part in given):
            given = [given]  # one polygon, as a row of numbers or as pairs
    if not isinstance(given, list):
        return shape(run_lengths=given, box=_box(annotation))
    box = _box(annotation) if is_loose else None
    if given or box:
        return shape(polygons=given, box=box)
    return shape() if is_loose and annotation.get("keypoints") else shape(problem="it has neither outline nor box")


def _keypoints_or_box(category: str, annotation: _Json) -> Shape:
    box, given = _box(annotation), annotation.get("keypoints") or []
    keypoints = np.array(given, np.float32)
    if keypoints.size % 3 or (len(given) and keypoints.shape[1:] == (2,) and (keypoints.ravel()[2::3] > 2).any()):
        return Shape(category, as_points(keypoints.reshape(-1, 2)), box, is_pose=True)  # with no flags of visibility
    if len(keypoints := keypoints.reshape(-1, 3)):
        return Shape(category, as_points(keypoints[keypoints[:, 2] > 0, :2]), box, is_pose=True)
    if box:
        return Shape(category, box=box)
    if points := annotation.get("point") or annotation.get("points"):
        return Shape(category, as_points(points))
    if not (outline := _outline(category, annotation)).polygons:
        raise ValueError("its bbox is not four numbers")
    return outline


def _contents(
    root: Path, config: ImageDataSection, fields: set[str], usual: set[str] | None = None
) -> dict[Path, _Json]:
    """The files whose annotations have one of `fields`. In a split, one named `instances` or with `usual` ones wins."""
    by_split: dict[str, list[Path]] = defaultdict(list)
    for path in label_files(root, config.labels, ".json"):
        is_named = re.search("coco|instances|annotations|^(train|val|valid|test).json", path.name.lower())
        if is_named or starts_with(path, rb'"(images|annotations|categories)"'):
            by_split[split_in_path(path, root)].append(path)
    contents: dict[Path, _Json] = {}
    for paths in by_split.values():
        named = [path for path in paths if "instances" in path.name.lower() and not config.labels]
        usable = {path: content for path in named or paths if _has(content := read_json(path), fields)}
        usable = {path: content for path, content in usable.items() if usual and _has(content, usual)} or usable
        if len(usable) > 1 and not config.labels:
            if len(named := [path for path in usable if split_named(name_below(path, root))]) != 1:
                names, fix = name_some([name_below(path, root) for path in usable]), "name yours in data.labels"
                raise InputError(f"{root} has several COCO files for one split ({names}); {fix}, or all by a glob.")
            usable = {named[0]: usable[named[0]]}
        if usable and named and len(paths) > len(named):
            others = name_some([path.name for path in paths if path not in named])
            assume(f"{next(iter(usable)).name} is read, for its name, and not {others}; data.labels chooses.")
        contents |= usable
    return contents


def _has(content: Any, fields: set[str]) -> bool:
    annotations = content.get("annotations") if isinstance(content, dict) and "images" in content else None
    return isinstance(annotations, list) and any(isinstance(a, dict) and a.keys() & fields for a in annotations)


def _read(root: Path, config: ImageDataSection, contents: dict[Path, _Json], shape_of: _ShapeOf) -> ShapeLabels | None:
    if not contents:
        return None
    finder, images, categories = ImageFinder(root, config.images), list[LabelledImage](), list[str]()
    parents, is_grouped = set[str](), False
    for path, content in sorted(contents.items(), key=lambda item: split_in_path(item[0], root) != "train"):
        with explained(MALFORMED, f"{path} is not in COCO's format", "export it again"):
            listed, split = _categories(content), split_in_path(path, root)
            names = {_id(one["id"]): str(one["name"]) for one in listed}
            categories += names.values()
            parents |= {
                str(one["supercategory"]) for one in listed if one.get("supercategory") not in (None, one["name"])
            }
            is_grouped |= _groups_points(content["annotations"], listed)
            shapes, problems = _by_image(path, content, names, shape_of)
            for entry in content["images"]:
                name = str(next((entry[field] for field in _NAME_FIELDS if entry.get(field)), ""))
                if image := finder.locate(name, split, str(path), path):
                    size = stated_size(*(int(float(entry.get(side) or 0)) for side in ("height", "width")))
                    for problem in problems[key := _id(entry["id"])]:
                        fault(path, problem, sample=image)
                    if not problems[key]:
                        images.append(LabelledImage(name_below(image, root), split, image, path, size, shapes[key]))
    if config.reading > 1 and (dummies := parents & {*categories} - {s.category for one in images for s in one.shapes}):
        assume(
            f"The category {name_some(sorted(dummies))} only groups the others and marks nothing, so it is no class."
        )
        categories = [name for name in categories if name not in dummies]
    crowds = [path for path, content in contents.items() if any(one.get("iscrowd") for one in content["annotations"])]
    warn("An annotation of a crowd (iscrowd) counts as one object", crowds if shape_of is _keypoints_or_box else [])
    labels = ShapeLabels(images, [*dict.fromkeys(categories)], True, list(contents), is_grouped and config.reading > 1)
    folders = {entry.image.parent for entry in images}
    return labels.warn_of_unlabelled(one for one in finder.images if one.parent in folders and one not in finder.named)


def _id(value: object) -> str:
    """One file may have 7, 7.0 and "7"."""
    return str(value).removesuffix(".0")


def _categories(content: _Json) -> list[_Json]:
    """In the order of their ids."""
    if isinstance(listed := content.get("categories"), dict):
        listed = [listed] if "id" in listed else [{"id": key, "name": name} for key, name in listed.items()]
    if not listed:
        ids = dict.fromkeys(one.get("category_id") for one in content["annotations"])
        listed = [{"id": key, "name": "object" if key is None else f"class {key}"} for key in ids]
    return sorted(listed, key=lambda one: (isinstance(one["id"], str), one["id"] or 0))


def _groups_points(annotations: list[_Json], categories: list[_Json]) -> bool:
    """A pose has as many keypoints as its category names. Some tools put all the points of an image there instead."""
    named, lengths = {_id(one["id"]): len(one.get("keypoints") or []) for one in categories}, defaultdict(set)
    for one in (one for one in annotations if one.get("keypoints")):
        lengths[_id(one.get("category_id"))].add(np.size(one["keypoints"]) // 3)
    return any(len(found) > 1 and max(found) > max(1, named.get(key, 0)) for key, found in lengths.items())


def _by_image(
    path: Path, content: _Json, names: dict[str, str], shape_of: _ShapeOf
) -> tuple[dict[str, list[Shape]], dict[str, list[str]]]:
    """The shapes, and the faults."""
    shapes: dict[str, list[Shape]] = {_id(entry["id"]): [] for entry in content["images"]}
    problems: dict[str, list[str]] = defaultdict(list)
    if len(shapes) < len(content["images"]):
        fault(path, f"{path} gives two images the same id; number them apart.")
    for number, annotation in enumerate(content["annotations"], start=1):
        where, image = f"{path}, annotation {annotation.get('id', number)},", _id(annotation["image_id"])
        if image not in shapes:
            fault(path, f"{where} names the image {image}, which is not listed; add it.", sample=f"image {image}")
        elif (category := _id(annotation.get("category_id"))) not in names:
            problems[image].append(f"{where} names the category {category}, which is not listed; add it.")
        else:
            try:
                shapes[image].append(shape_of(names[category], annotation))
            except MALFORMED as error:
                problems[image].append(f"{where} has no keypoint or box ({error}); correct it.")
    return shapes, problems
