"""COCO's JSON files, for the readers of masks and of points."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_jobs.config.text import read_json
from raytrain_jobs.engine.findings import checking, fault, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.vision.finder import ImageFinder
from raytrain_jobs.vision.layouts import label_files, split_in_path


@dataclass(frozen=True)
class CocoImage:
    name: str
    image: Path
    file: Path
    size: tuple[int, int] | None
    """(height, width), as the file states it."""
    annotations: list[dict[str, Any]]
    """Each has its `category` by name."""


@dataclass(frozen=True)
class Coco:
    splits: dict[str, list[CocoImage]]
    categories: list[str]
    """In the order of their ids, which may have gaps."""


def read_coco(root: Path, chosen: list[str] | None, fields: set[str], preferred: str) -> Coco | None:
    """Reads the files whose annotations have one of `fields`. Of several for a split, one named `preferred` wins."""
    by_split: dict[str, list[Path]] = defaultdict(list)
    for path in label_files(root, chosen, ".json"):
        by_split[split_in_path(path, root)].append(path)
    contents: dict[Path, dict[str, Any]] = {}
    for paths in by_split.values():
        named = [path for path in paths if preferred in path.name.lower() and not chosen]
        usable = {path: content for path in named or paths if (content := _content(path, fields))}
        if len(usable) > 1 and not chosen:
            names = name_some([path.relative_to(root).as_posix() for path in usable])
            raise InputError(f"{root} has several COCO files for one split ({names}); name yours in data.labels.")
        contents |= usable
    if not contents:
        return None
    finder, coco = ImageFinder(root), Coco(defaultdict(list), [])
    for path, content in sorted(contents.items(), key=lambda item: split_in_path(item[0], root) != "train"):
        try:
            _add_file(coco, path, content, root, finder)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is not in COCO's format ({error!r}); export it again.") from error
    listed = {entry.image for images in coco.splits.values() for entry in images}
    folders = {image.parent for image in listed}
    warn(
        "Left out, for want of labels",
        [image for image in finder.images if image.parent in folders and image not in listed],
    )
    for images in coco.splits.values():
        for image in (image for image, count in Counter(entry.image for entry in images).items() if count > 1):
            fault(image, f"{image} is labelled twice; remove one entry, or name one file in data.labels.")
    return Coco(
        {split: sorted(images, key=lambda image: image.name) for split, images in coco.splits.items()}, coco.categories
    )


def _content(path: Path, fields: set[str]) -> dict[str, Any] | None:
    content = read_json(path)
    annotations = content.get("annotations") if isinstance(content, dict) and "images" in content else None
    is_usable = isinstance(annotations, list) and any(isinstance(a, dict) and a.keys() & fields for a in annotations)
    return content if is_usable else None


def _add_file(coco: Coco, path: Path, content: dict[str, Any], root: Path, finder: ImageFinder) -> None:
    names = {entry["id"]: str(entry["name"]) for entry in sorted(content["categories"], key=lambda entry: entry["id"])}
    coco.categories.extend(name for name in dict.fromkeys(names.values()) if name not in coco.categories)
    annotations: dict[Any, list[dict[str, Any]]] = {entry["id"]: [] for entry in content["images"]}
    if len(annotations) < len(content["images"]):
        fault(path, f"{path} gives two images the same id; number them apart.")
    for annotation in content["annotations"]:
        if annotation["image_id"] in annotations and annotation["category_id"] in names:
            annotations[annotation["image_id"]].append(annotation | {"category": names[annotation["category_id"]]})
        else:
            fault(
                path,
                f"{path}, annotation {annotation.get('id')}, names an image or category that is not listed; add it.",
            )
    split = split_in_path(path, root)
    for entry in content["images"]:
        with checking(path):
            image = finder.find(str(entry["file_name"]), split, str(path))
            size = (int(entry["height"]), int(entry["width"])) if entry.get("height") else None
            name = image.relative_to(root).as_posix()
            coco.splits[split].append(CocoImage(name, image, path, size, annotations[entry["id"]]))
