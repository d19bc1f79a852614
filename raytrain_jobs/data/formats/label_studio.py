"""Label Studio's exports as JSON and JSON-MIN. Its coordinates are percentages of the image."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data import shapes
from raytrain_jobs.data.label_files import starts_with
from raytrain_jobs.data.listing import IMAGE_SUFFIXES, ImageFinder, label_files, name_below, split_in_path, split_named
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points, stated_size
from raytrain_jobs.data.validation import assume, checking, warn
from raytrain_jobs.errors import InputError, explained, name_some

_Json = dict[str, Any]
_MARKS = rb'"(annotation_id|original_width|was_cancelled|completed_by|total_annotations)"'
_IMAGE_NAME = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(\?.*)?$", re.IGNORECASE)
_GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle", "imageDataURL", "vertices")


class _Annotation(NamedTuple):
    """One person's work on one image."""

    file: Path
    annotator: str
    rank: tuple[bool, str]
    regions: dict[str, list[_Json]]
    """By the control that they were drawn with."""


@data_format(
    "label_studio",
    tasks=["counting", "segmentation"],
    looks_like="images, and an export as JSON or JSON-MIN",
    keys=["images", "labels", "annotator"],
    order=LATER + 200,
)
def read_label_studio(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    if not (paths := [path for path in label_files(root, config.labels, ".json", 3) if starts_with(path, _MARKS)]):
        return None
    finder, by_image = ImageFinder(root, config.images), defaultdict[Path, list[_Annotation]](list)
    for path in paths:
        content, split = read_json(path), split_in_path(path, root)
        with explained(MALFORMED, f"{path} is not in Label Studio's format", "export it again as JSON"):
            for task in content if isinstance(content, list) else [content]:
                name, annotations = _task(task, path)
                if annotations and (image := finder.locate(name, split, f"{path}, task {task.get('id')},", path)):
                    by_image[image] += annotations
    found = []
    for image, chosen in _choose(by_image, config).items():
        split = split_named(f"{name_below(image.parent, root)}/{name_below(chosen.file, root)}") or "train"
        problem = f"{chosen.file} has a region of {image.name} that cannot be read"
        with checking(chosen.file, sample=image), explained(MALFORMED, problem, "correct or remove it"):
            regions = _distinct(chosen.regions)
            size = _size(regions[0]) if regions else None
            found.append(
                LabelledImage(name_below(image, root), split, image, chosen.file, size, [*map(_shape, regions)])
            )
    unlabelled = [image for image in finder.images if image not in by_image]
    warn("Left out, for want of a submitted annotation (predictions, drafts and skipped tasks are none)", unlabelled)
    return ShapeLabels(found, sources=paths)


def _task(task: _Json, file: Path) -> tuple[str, list[_Annotation]]:
    """Its image's name, and what was submitted for it."""
    if isinstance(task.get("task"), dict):  # a target storage has a file for each annotation
        task = {"data": task["task"]["data"], "annotations": [task]}
    if isinstance(data := task.get("data"), dict):
        given = [(one, _results(one)) for one in task.get("annotations") or task.get("completions") or []]
    else:  # JSON-MIN
        controls = {key: value for key, value in task.items() if isinstance(value, list)}
        data, given = task, [(task, controls)] if controls or task.get("annotation_id") else []
    annotations = []
    for one, regions in given:
        if not (one.get("was_cancelled") or one.get("skipped")):
            who = one.get("completed_by") or one.get("annotator")
            who = who.get("email") or who.get("id") if isinstance(who, dict) else who
            rank = (bool(one.get("ground_truth")), str(one.get("updated_at") or one.get("created_at") or ""))
            annotations.append(_Annotation(file, str(who), rank, regions))
    names = [value for value in data.values() if isinstance(value, str) and _IMAGE_NAME.search(value)]
    return str(
        data["image"] if data.get("image") in names or (not names and "image" in data) else [*names, ""][0]
    ), annotations


def _results(annotation: _Json) -> dict[str, list[_Json]]:
    """As JSON-MIN has them."""
    regions = defaultdict(list)
    for result in annotation["result"]:
        sizes = {side: result.get(side) for side in ("original_width", "original_height")}
        regions[result.get("from_name")].append(sizes | result.get("value", {}))
    return regions


def _choose(by_image: dict[Path, list[_Annotation]], config: ImageDataSection) -> dict[Path, _Annotation]:
    """One annotation of each image: adding them up would count each object twice."""
    people = Counter(one.annotator for annotations in by_image.values() for one in annotations)
    if (wanted := config.annotator) is not None:
        if str(wanted) not in people:
            raise InputError(f"data.annotator is {wanted!r}, and the labels have {shapes.tally(people)}; choose one.")
        by_image = {image: [one for one in of if one.annotator == str(wanted)] for image, of in by_image.items()}
        warn(f"Left out, as annotator {wanted} has not labelled them", [one for one, of in by_image.items() if not of])
    if several := [image.name for image, annotations in by_image.items() if len(annotations) > 1]:
        key = f" data.annotator chooses among {shapes.tally(people)}."
        rule = "the one marked as ground truth is taken, or else the latest"
        assume(f"{len(several)} images have several annotations ({name_some(several, 3)}): {rule}.{key}")
    return {image: max(reversed(of), key=lambda one: one.rank) for image, of in by_image.items() if of}


def _distinct(controls: dict[str, list[_Json]]) -> list[_Json]:
    """A region appears once for each control that says something about it, such as its label or a choice."""
    regions: dict[tuple[str, int], _Json] = {}
    for listed in controls.values():
        seen = Counter[str]()
        for region in (one for one in listed if isinstance(one, dict) and one.keys() & _GEOMETRY):
            seen[geometry := json.dumps([region.get(key) for key in _GEOMETRY])] += 1
            regions[geometry, seen[geometry]] = region | regions.get((geometry, seen[geometry]), {})
    return list(regions.values())


def _size(region: _Json) -> shapes.Size:
    if size := stated_size(region.get("original_height"), region.get("original_width")):
        return size
    raise ValueError("it has no original_width and original_height")


def _shape(region: _Json) -> Shape:
    label = str(next((names[0] for key, names in region.items() if key.endswith("labels") and names), "object"))
    scale, degrees = np.array(_size(region)[::-1]) / 100, float(region.get("rotation") or 0)

    def pair(x: str, y: str) -> np.ndarray:
        return np.array([float(region[x]), float(region[y])]) * scale

    if "rle" in region:
        return Shape(label, pixels=lambda size: _brush(bytes(region["rle"]), size))
    if "imageDataURL" in region:
        return Shape(label, pixels=lambda size: shapes.embedded_mask(region["imageDataURL"]).reshape(size))
    if "vertices" in region:  # a vector, which has only its category
        return Shape(label)
    if "points" in region:
        return Shape(label, polygons=[as_points(region["points"]) * scale])
    if "radiusX" in region:
        return shapes.ellipse(label, pair("x", "y"), pair("radiusX", "radiusY"), degrees)
    if "height" in region:
        (left, top), (width, height) = pair("x", "y"), pair("width", "height")
        return shapes.rectangle(label, (left, top, width, height), degrees, pivot=(left, top))
    return Shape(label, as_points(pair("x", "y")))


def _brush(packed: bytes, size: shapes.Size) -> np.ndarray:
    """The canvas's RGBA bytes, packed as a stream of bits: a header, then runs of one value or of literal ones."""
    bits, place = format(int.from_bytes(packed), f"0{8 * len(packed)}b"), 0

    def take(width: int) -> int:
        nonlocal place
        place += width
        return int(bits[place - width : place], 2)

    if (total := take(32)) != 4 * size[0] * size[1] or (value_bits := take(5) + 1) > 8:
        raise ValueError("its brush mask has another size than the image")
    length_bits, canvas = [take(4) + 1 for _ in range(4)], bytearray()
    while len(canvas) < total:
        repeats, length = take(1), take(length_bits[take(2)]) + 1
        canvas += bytes([take(value_bits)]) * length if repeats else bytes(take(value_bits) for _ in range(length))
    alpha = np.frombuffer(canvas, np.uint8)[3:total:4].reshape(size)
    return alpha > alpha.max() // 2  # strokes have soft edges
