"""Pascal VOC's XML file of objects for each image, as LabelImg, Roboflow and CVAT write it too."""

import math
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data import shapes
from raytrain_jobs.data.label_files import read_xml, some_of, splits_of, starts_with, warn_of_namesakes
from raytrain_jobs.data.listing import ImageFinder, label_files, name_below, split_in_path, stem_below
from raytrain_jobs.data.pairing import pair_by_name
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.scan import read_each
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points, stated_size
from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import explained


class _Annotation(NamedTuple):
    image_name: str
    size: shapes.Size | None
    objects: list[Shape]
    difficult: int


@data_format(
    "voc_xml",
    tasks=["counting", "segmentation"],
    looks_like="an XML file of objects for each image",
    keys=["images", "labels"],
    order=LATER + 100,
)
def read_voc_xml(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    paths = label_files(root, config.labels, ".xml", depth=30)
    if not any(starts_with(path, rb"<annotation[\s>]") for path in some_of(paths)):
        return None
    parsed = zip(paths, read_each("Reading labels", paths, _parse, lambda path: path), strict=True)
    contents = {path: content for path, content in parsed if content}
    finder = ImageFinder(root, config.images)
    # VOC's masks have the same names as its images.
    photos = [image for image in finder.images if not image.parent.name.lower().startswith("segmentation")]
    files = _pair(photos or finder.images, paths, contents, root)
    warn_of_namesakes(photos, contents, root, "each gets its labels")
    paired = set(files.values())
    for path in (path for path in contents if path not in paired):
        name = contents[path].image_name or path.stem
        image = finder.locate(name, split_in_path(path.parent, root), str(path), path)
        if image and (other := files.setdefault(image, path)) != path:
            problem = f"{image} is labelled twice, in {other} and {path}"
            fault(path, f"{problem}; remove one, or pick one in data.labels.", sample=image)
    warn("Left out, for want of labels", [image for image in photos if image not in files])
    if difficult := sum(content.difficult for content in contents.values()):
        assume(f"The {difficult} objects that are marked as difficult are used like the others.")
    splits, lists = splits_of(files, root)
    found = [
        LabelledImage(name_below(image, root), split, image, files[image], content.size, content.objects)
        for image, split in splits
        if (content := contents.get(files[image]))
    ]
    return ShapeLabels(found, sources=lists)


def _pair(images: list[Path], paths: list[Path], contents: dict[Path, _Annotation], root: Path) -> dict[Path, Path]:
    """The name inside a file is often stale, so an image of the file's own name comes first, and a likeness last."""
    beside, names = {stem_below(path, root): path for path in paths}, {image.name for image in images}
    files = {image: beside[stem] for image in images if (stem := stem_below(image, root)) in beside}
    others = [image for image in images if image not in files], sorted({*paths} - {*files.values()}, key=str)
    for image, path in pair_by_name(*others, root).items():
        named = contents[path].image_name if path in contents else ""
        if named not in names or (path.stem == image.stem and named.lower().endswith(image.suffix.lower())):
            files[image] = path
    return files


def _parse(path: Path) -> _Annotation | None:
    if (document := read_xml(path)).tag != "annotation":
        return None
    objects = [one for one in document.findall("object") if (one.findtext("deleted") or "").strip() != "1"]
    with explained(MALFORMED, f"{path} has an object or a size that is not in Pascal VOC's format", "correct it"):
        size = stated_size(*((document.findtext(f"size/{side}") or "").strip() for side in ("height", "width")))
        difficult = sum((one.findtext("difficult") or "").strip() == "1" for one in objects)
        return _Annotation((document.findtext("filename") or "").strip(), size, [*map(_shape, objects)], difficult)


def _shape(element: Element) -> Shape:
    """An object's parts, such as a person's hands, are no objects."""
    name = (element.findtext("name") or "").strip()

    def numbers(parent: str, *tags: str) -> list[float]:
        return [float(element.findtext(f"{parent}/{tag}") or "nan") for tag in tags]

    # Roboflow numbers the vertices, as x1 and y1, and MIT's LabelMe wraps each in a pt.
    if outline := [one.text for one in element.iterfind("polygon//") if one.tag.rstrip("0123456789") in ("x", "y")]:
        return Shape(name, polygons=[as_points(list(zip(outline[::2], outline[1::2], strict=True)))])
    if element.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, radians = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return shapes.rectangle(name, (x - width / 2, y - height / 2, width, height), math.degrees(radians))
    if element.find("bndbox") is None and element.find("point") is not None:
        return Shape(name, as_points(numbers("point", "x", "y")))
    turns = (one.findtext("value") for one in element.iterfind("attributes/attribute[name='rotation']"))  # CVAT's
    box = shapes.extent(numbers("bndbox", "xmin", "ymin", "xmax", "ymax"))
    return shapes.rectangle(name, box, float(next(turns, None) or 0))
