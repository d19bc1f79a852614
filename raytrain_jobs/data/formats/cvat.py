"""The XML that CVAT exports as "CVAT for images"."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data import shapes
from raytrain_jobs.data.images import MOST_PIXELS
from raytrain_jobs.data.label_files import read_xml, starts_with
from raytrain_jobs.data.listing import SPLIT_OF_WORD, ImageFinder, label_files, name_below, split_in_path, split_named
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points, stated_size
from raytrain_jobs.data.validation import checking, fault, warn
from raytrain_jobs.errors import explained

_LOOKS_LIKE, _KEYS = "images, and an XML export for images", ["images", "labels"]
_WITHOUT_AREA = ("tag", "points", "skeleton", "polyline", "cuboid")


@data_format("cvat", tasks=["counting"], looks_like=_LOOKS_LIKE, keys=_KEYS, order=60)
@data_format("cvat", tasks=["segmentation"], looks_like=_LOOKS_LIKE, keys=_KEYS, order=LATER + 60)
def read_cvat(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    paths = [
        path
        for path in label_files(root, config.labels, ".xml")
        if starts_with(path, rb"<annotations[\s>/]") or path.stem.lower() in ("annotations", *SPLIT_OF_WORD)
    ]
    documents = {path: read_xml(path) for path in paths}
    if not (exports := {path: document for path, document in documents.items() if document.tag == "annotations"}):
        return None
    finder, found, categories = ImageFinder(root, config.images), [], list[str]()
    misread: dict[tuple[str, str], Path] = {}
    for path, document in exports.items():
        listed = document.iterfind("meta//labels/label")
        categories += [one.findtext("name", "") for one in listed if one.findtext("type") not in _WITHOUT_AREA]
        if document.find("track") is not None:
            fault(path, f"{path} has video tracks; export it as `CVAT for images`.")
        for element in document.findall("image"):
            subset = element.get("subset", "")
            split = SPLIT_OF_WORD.get(subset.lower()) or split_in_path(path, root)
            if subset.lower() not in ("", "default", *SPLIT_OF_WORD) and split_named(subset) != split:
                misread[subset, split] = path
            if image := finder.locate(element.get("name", ""), split, str(path), path):
                problem = f"{path} has points for {image.name} that are not x,y;x,y"
                with checking(path, sample=image), explained(MALFORMED, problem, "correct them"):
                    own = [_shape(part) for part in element if part.tag not in ("tag", "attribute")]
                    size = stated_size(element.get("height"), element.get("width"))
                    found.append(LabelledImage(name_below(image, root), split, image, path, size, own))
    for (subset, split), path in misread.items():
        warn(f"The subset {subset!r} counts as {split}; to change that, name it train, val or test in", [path])
    labels = ShapeLabels(found, list(dict.fromkeys(categories)), sources=list(exports))
    return labels.warn_of_unlabelled(finder.images)


def _shape(element: Element) -> Shape:
    label = element.get("label", "")
    if element.tag == "points":
        return Shape(label, _points(element))
    try:
        return replace(_area(label, element), layer=int(element.get("z_order", 0)))
    except MALFORMED as error:
        return Shape(label, problem=f"its {element.tag} is damaged: {error}")


def _points(element: Element) -> np.ndarray:
    return as_points([pair.split(",") for pair in element.get("points", "").split(";")])


def _area(label: str, element: Element) -> Shape:
    """A polyline or a cuboid has only its category."""

    def numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    degrees = float(element.get("rotation", 0))
    if element.tag == "polygon":
        return Shape(label, polygons=[_points(element)])
    if element.tag == "box":
        return shapes.rectangle(label, shapes.extent(numbers("xtl", "ytl", "xbr", "ybr")), degrees)
    if element.tag == "ellipse":
        return shapes.ellipse(label, numbers("cx", "cy"), numbers("rx", "ry"), degrees)
    if element.tag == "skeleton":
        joints = [_points(joint) for joint in element.findall("points") if joint.get("outside") != "1"]
        return Shape(label, as_points(joints), is_pose=True)
    if element.tag != "mask":
        return Shape(label)
    left, top, width, height = map(int, numbers("left", "top", "width", "height"))
    text = element.attrib["rle"]

    def pixels(size: shapes.Size) -> np.ndarray:
        runs = [int(run) for run in text.split(",")]  # row by row within its box, starting with the background
        if sum(runs) != width * height or width * height > MOST_PIXELS:
            raise ValueError("its run lengths do not fill its box")
        return shapes.placed(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width), left, top, size)

    return Shape(label, box=(left, top, width, height), pixels=pixels)
