"""The XML that CVAT exports as "CVAT for images"."""

from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.data.listing import SPLIT_OF_WORD, ImageFinder, label_files, split_in_path
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points, stated_size
from raytrain_jobs.data.validation import checking, fault
from raytrain_jobs.errors import InputError, explained


@data_format("cvat", tasks=["counting"], looks_like="images, and an XML export with points", keys=["labels"], order=60)
def read_cvat(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    documents = {path: _parse_xml(path) for path in label_files(root, config.labels, ".xml")}
    if not (exports := {path: document for path, document in documents.items() if document.tag == "annotations"}):
        return None
    finder, found = ImageFinder(root), []
    for path, document in exports.items():
        if document.find("track") is not None:
            fault(path, f"{path} has video tracks; export it as `CVAT for images`.")
        for element in document.findall("image"):
            split = SPLIT_OF_WORD.get(element.get("subset", "").lower()) or split_in_path(path, root)
            with checking(path):
                image = finder.find(element.get("name", ""), split, str(path))
                with explained(MALFORMED, f"{path} has points for {image.name} that are not x,y;x,y", "correct them"):
                    # Only the image's own children: a skeleton's points are joints.
                    shapes = [_shape(part) for part in element if part.tag in ("points", "polygon", "box", "ellipse")]
                    size = stated_size(element.get("height"), element.get("width"))
                found.append(LabelledImage(image.relative_to(root).as_posix(), split, image, path, size, shapes))
    return ShapeLabels(found).warn_of_unlabelled(finder.images)


def _shape(element: Element) -> Shape:
    """An ellipse becomes its box."""
    label, pairs = element.get("label", ""), [pair.split(",") for pair in element.get("points", "").split(";")]
    if element.tag == "points":
        return Shape(label, as_points(pairs))
    with suppress(*MALFORMED):  # it matters only to a task that uses such shapes
        if element.tag == "polygon":
            return Shape(label, polygons=[as_points(pairs)])
        if element.tag == "box":
            left, top, right, bottom = (float(element.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
            return Shape(label, box=(left, top, right - left, bottom - top))
        x, y, across, down = (float(element.attrib[name]) for name in ("cx", "cy", "rx", "ry"))
        return Shape(label, box=(x - across, y - down, 2 * across, 2 * down))
    return Shape(label)


def _parse_xml(path: Path) -> Element:
    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not read; export it without them.") from error
    except ParseError as error:
        raise InputError(f"{path} is not valid XML ({error}); export it again.") from error
