"""Recognises a data set's layout, and pairs its images with their masks."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from raytrain_jobs.config.text import read_text
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.vision.images import IMAGE_SUFFIXES, by_stem, find_images
from raytrain_jobs.vision.splits import SPLIT_SPELLINGS, child

log = logging.getLogger(__name__)

CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
VOC_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir")
_MASK_SUFFIX = re.compile(r"[_.-](mask|masks|label|labels|seg|segmentation|gt|l)$", re.IGNORECASE)


@dataclass(frozen=True)
class Record:
    name: str
    image: Path
    mask: Path


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[Record]]
    class_names: list[str] | None = None
    ignore: int = 255


def read_layout(root: Path, format: str) -> Layout:
    for name, read in _READERS.items():
        if format in ("auto", name) and (layout := read(root)):
            return layout
    expected = "; ".join(shape for name, shape in _SHAPES.items() if format in ("auto", name))
    raise InputError(f"data.root is {root}, which has no layout of data.format {format}; it needs {expected}.")


def _read_camvid(root: Path) -> Layout | None:
    # The folders are enough: the lists beside them hold paths from another machine.
    folders = {split: (child(root, split), child(root, f"{split}annot")) for split in SPLIT_SPELLINGS}
    splits = {split: _pair(images, masks) for split, (images, masks) in folders.items() if images and masks}
    return Layout(splits, CAMVID_CLASSES.split(), ignore=11) if splits else None


def _read_voc(root: Path) -> Layout | None:
    for inner in ("VOCdevkit", "VOC2012"):
        root = child(root, inner) or root
    image_folder, mask_folder = child(root, "JPEGImages"), child(root, "SegmentationClass")
    if not image_folder or not mask_folder:
        return None
    listed = child(root, "class_names.txt")  # as LabelMe exports it
    lines = read_text(listed).split("\n") if listed else VOC_CLASSES.split()
    classes = [line.strip() for line in lines if line.strip() not in ("", "__ignore__")]
    lists = {split: child(root / "ImageSets" / "Segmentation", f"{split}.txt") for split in SPLIT_SPELLINGS}
    images, masks = (by_stem(find_images(folder), folder) for folder in (image_folder, mask_folder))
    if not any(lists.values()):  # most VOC images have no mask
        return Layout({"train": _pair(image_folder, mask_folder, every_image=False)}, classes)
    splits = {}
    for split, path in lists.items():
        names = _listed_names(path, images) if path else []
        missing = [name for name in names if name not in images or name not in masks]
        if split == "test" and missing == names:
            continue  # the official test images have no labels
        if missing:
            raise InputError(
                f"{path} lists {name_some(missing)}, without an image in {image_folder.name} and a mask in "
                f"{mask_folder.name}; add the files or remove the lines."
            )
        splits[split] = [Record(name, images[name], masks[name]) for name in names]
    return Layout(splits, classes)


def _listed_names(path: Path, images: dict[str, Path]) -> list[str]:
    """A line is a name, or the paths of an image and its mask. The order of the lines does not matter."""
    names = set()
    for line in read_text(path).split("\n"):
        entry = line.strip().strip('"')
        if entry and entry not in images and not entry.startswith("#"):
            first = PureWindowsPath(entry.split()[0])  # which reads both kinds of slash
            names.add(first.stem if first.suffix.lower() in IMAGE_SUFFIXES else entry)
        elif entry in images:
            names.add(entry)
    return sorted(names)


def _read_folders(root: Path) -> Layout | None:
    images, masks = child(root, *_IMAGE_FOLDERS), child(root, *_MASK_FOLDERS)
    splits = {}
    for split, spellings in SPLIT_SPELLINGS.items():
        if images and masks:
            pair = child(images, *spellings), child(masks, *spellings)
        else:
            inner = child(root, *spellings)
            pair = (child(inner, *_IMAGE_FOLDERS), child(inner, *_MASK_FOLDERS)) if inner else (None, None)
        if pair[0] and pair[1]:
            splits[split] = _pair(pair[0], pair[1])
        elif pair[0] and split != "test":
            raise InputError(f"{pair[0]} has no folder of masks to go with it; add one, named masks.")
    if not splits and images and masks:
        splits["train"] = _pair(images, masks)
    return Layout(splits) if splits else None


def _pair(image_folder: Path, mask_folder: Path, every_image: bool = True) -> list[Record]:
    images = by_stem(find_images(image_folder), image_folder)
    masks: dict[str, Path] = {}
    for name, path in by_stem(find_images(mask_folder), mask_folder).items():
        owner = name if name in images else _MASK_SUFFIX.sub("", name)
        if masks.setdefault(owner, path) != path:
            raise InputError(f"{masks[owner]} and {path.name} are masks of the same image; keep one.")
    unlabelled, orphans = sorted(images.keys() - masks.keys()), sorted(masks.keys() - images.keys())
    if len(unlabelled) == len(images):
        raise InputError(f"No image in {image_folder} has a mask in {mask_folder}; give each mask its image's name.")
    if unlabelled and every_image:
        log.warning("Left out, as they have no mask in %s: %s.", mask_folder, name_some(unlabelled))
    if orphans:
        log.warning("Left out, as they have no image in %s: %s.", image_folder, name_some(orphans))
    return [Record(name, images[name], masks[name]) for name in sorted(images.keys() & masks.keys())]


_READERS: dict[str, Callable[[Path], Layout | None]] = {
    "camvid": _read_camvid,
    "voc": _read_voc,
    "folders": _read_folders,
}
_SHAPES = {
    "camvid": "train/ and trainannot/ (camvid)",
    "voc": "JPEGImages/ and SegmentationClass/ (voc)",
    "folders": "images/ and masks/, with train/ and val/ above or below them if there are splits (folders)",
}
