"""What labelling tools export: CVAT's XML, LabelMe's JSON and COCO's."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from raytrain_jobs.config.text import read_json, read_text
from raytrain_jobs.engine.findings import assume, checking, fault, warn
from raytrain_jobs.engine.listing import files_below
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.config import Data
from raytrain_jobs.tasks.counting.records import Record, Splits, as_points
from raytrain_jobs.vision.coco import read_coco
from raytrain_jobs.vision.finder import ImageFinder
from raytrain_jobs.vision.images import stem_below
from raytrain_jobs.vision.layouts import SPLIT_OF_WORD, label_files, split_in_path
from raytrain_jobs.vision.scan import read_each

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)
_SHAPES_LOOKED_FOR_IN = 5


class _Labelled(NamedTuple):
    split: str
    image: Path
    size: tuple[int, int] | None
    shapes: list[tuple[str, np.ndarray]]
    """Each has a category and points."""
    has_other_shapes: bool = False


def read_cvat(root: Path, config: Data) -> Splits:
    documents = {path: _parse_xml(path) for path in label_files(root, config.labels, ".xml")}
    exports = {path: document for path, document in documents.items() if document.tag == "annotations"}
    if not exports:
        return {}
    finder, found = ImageFinder(root), []
    for path, document in exports.items():
        if document.find("track") is not None:
            fault(path, f"{path} has video tracks; export it as `CVAT for images`.")
        for element in document.findall("image"):
            split = SPLIT_OF_WORD.get(element.get("subset", "").lower()) or split_in_path(path, root)
            with checking(path):
                image = finder.find(element.get("name", ""), split, str(path))
                others = any(shape.tag in ("box", "ellipse", "polygon") for shape in element)
                try:  # only the image's own children: a skeleton's points are joints
                    shapes = [
                        (
                            shape.get("label", ""),
                            as_points([pair.split(",") for pair in shape.attrib["points"].split(";")]),
                        )
                        for shape in element.findall("points")
                    ]
                    found.append(
                        _Labelled(split, image, _size(element.get("height"), element.get("width")), shapes, others)
                    )
                except _MALFORMED as error:
                    raise InputError(
                        f"{path} has points for {image.name} that are not x,y;x,y ({error}); correct them."
                    ) from error
    return _splits(found, finder.images, root, config)


def _parse_xml(path: Path) -> Element:
    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not read; export it without them.") from error
    except ParseError as error:
        raise InputError(f"{path} is not valid XML ({error}); export it again.") from error


def read_labelme(root: Path, config: Data) -> Splits:
    paths = [path for path in files_below(root) if path.suffix.lower() == ".json"]
    if config.labels or not any(map(has_shapes, paths[:_SHAPES_LOOKED_FOR_IN])):
        return {}
    finder = ImageFinder(root)
    beside = {stem_below(image, root): image for image in finder.images}

    def read(path: Path) -> _Labelled | None:
        content, split = read_json(path), split_in_path(path.parent, root)
        if not isinstance(content, dict) or "shapes" not in content:
            return None
        try:  # a renamed pair of files still holds the old name
            name = "/".join(
                part for part in PureWindowsPath(content.get("imagePath") or path.stem).parts if part != ".."
            )
            image = beside.get(stem_below(path, root)) or finder.find(name, split, str(path))
            points = [shape for shape in content["shapes"] if shape.get("shape_type") in ("point", "points")]
            shapes = [(str(shape.get("label", "")), as_points(shape["points"])) for shape in points]
            return _Labelled(
                split,
                image,
                _size(content.get("imageHeight"), content.get("imageWidth")),
                shapes,
                len(points) < len(content["shapes"]),
            )
        except _MALFORMED as error:
            raise InputError(f"{path} is not in LabelMe's format ({error!r}); save it again.") from error

    return _splits(
        filter(None, read_each("Reading labels", paths, read, lambda path: path)), finder.images, root, config
    )


def has_shapes(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"shapes"' in file.read(2**16).replace(b"\0", b"")


def read_coco_points(root: Path, config: Data) -> Splits:
    if (coco := read_coco(root, config.labels, {"keypoints", "bbox"}, "instances")) is None:
        return {}
    found = []
    for split, images in coco.splits.items():
        for entry in images:
            try:
                shapes = [(annotation["category"], _coco_point(annotation)) for annotation in entry.annotations]
                found.append(_Labelled(split, entry.image, entry.size, shapes))
            except _MALFORMED as error:
                fault(
                    entry.file,
                    f"{entry.file} has an annotation of {entry.name} with no keypoint or box ({error!r}); correct it.",
                )
    assume("Each annotation is one point: its first labelled keypoint, or else the centre of its box.")
    return _splits(found, [], root, config)


def _coco_point(annotation: dict[str, Any]) -> np.ndarray:
    keypoints = np.array(annotation.get("keypoints") or [], np.float32).reshape(-1, 3)
    if len(labelled := keypoints[keypoints[:, 2] > 0]) or (len(keypoints) and not annotation.get("bbox")):
        return as_points(labelled[:1, :2])
    left, top, width, height = map(float, annotation["bbox"])
    return as_points([[left + width / 2, top + height / 2]])


def _size(height: Any, width: Any) -> tuple[int, int] | None:
    return (round(float(height)), round(float(width))) if height and width else None


def _splits(found: Iterable[_Labelled], images: list[Path], root: Path, config: Data) -> Splits:
    records: dict[str, dict[Path, Record]] = defaultdict(dict)
    counts = Counter[str]()
    uncounted = []
    for split, image, size, shapes, has_other_shapes in found:
        uncounted += [image] if has_other_shapes else []
        for category, points in shapes:
            counts[category] += len(points)
        chosen = [points for category, points in shapes if config.categories is None or category in config.categories]
        record = Record(image.relative_to(root).as_posix(), image, np.concatenate([as_points([]), *chosen]), size)
        if records[split].setdefault(image, record) is not record:
            fault(image, f"{image} is labelled twice; remove one entry, or name one file in data.labels.")
    seen = name_some([f"{category} ({count})" for category, count in counts.most_common()])
    for category in set(config.categories or []) - counts.keys():
        raise InputError(f"data.categories has {category!r}, and the labels have {seen}; choose from those.")
    if len(counts) > 1 and config.categories is None:
        assume(f"All categories count: {seen}. data.categories chooses among them.")
    warn("Only points count, and these also have boxes or other shapes", uncounted)
    warn("Left out, for want of labels", [image for image in images if not any(image in of for of in records.values())])
    return {
        split: sorted(of_split.values(), key=lambda record: record.name) for split, of_split in records.items()
    } or {"train": []}
