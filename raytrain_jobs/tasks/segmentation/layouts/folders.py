"""A folder of images beside a folder of masks."""

import re
from pathlib import Path

from raytrain_jobs.engine.findings import fault, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.layouts.tables import with_table
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.images import by_stem, find_images
from raytrain_jobs.vision.layouts import SPLIT_OF_WORD, SPLIT_SPELLINGS, child, split_folders, split_in_path, subfolders

CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir")
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir")
_IMAGE_WORDS = re.compile(r"image|img|raw|still|frame|photo|original", re.IGNORECASE)
_MASK_WORDS = re.compile(r"mask|label|annot|truth|seg|(?<![a-z])gt", re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"[_.-](mask|masks|label|labels|seg|segmentation|gt|l)$", re.IGNORECASE)


def read_camvid(root: Path, config: Data) -> Layout | None:
    # The folders are enough: the lists beside them hold paths from another machine.
    found = {split: (child(root, split), child(root, f"{split}annot")) for split in SPLIT_SPELLINGS}
    splits = {split: pair(images, masks) for split, (images, masks) in found.items() if images and masks}
    return Layout(splits, CAMVID_CLASSES.split(), ignore=11) if splits else None


def read(root: Path, config: Data) -> Layout | None:
    splits = paired_splits(root)
    return with_table(Layout(splits), root, config) if splits else None


def paired_splits(root: Path) -> dict[str, list[Record]]:
    found: dict[str, tuple[Path | None, Path | None]] = {}
    for split in SPLIT_SPELLINGS:  # train/images, or train beside train_labels
        named = [path for path in subfolders(root) if _names_split(path, split, root)]
        if len(named) == 1 and subfolders(named[0]):
            named = subfolders(named[0])
        plain = next((path for path in named if path.name.lower() in SPLIT_OF_WORD), None)
        images, masks = _images_and_masks(named)
        if images or (masks and plain):
            found[split] = (images or plain, masks)
    if not any(masks for _, masks in found.values()):
        found = {}
    if "train" not in found:  # images/train, or no splits
        others = [path for path in subfolders(root) if not any(_names_split(path, split, root) for split in found)]
        images, masks = _images_and_masks(others)
        if images and masks and find_images(masks):
            below = split_folders(masks)
            found |= {split: (path, below.get(split)) for split, path in split_folders(images).items()} or {
                "train": (images, masks)
            }
    for split, (images, masks) in found.items():
        if not masks and split != "test":
            raise InputError(f"{images} has no folder of masks to go with it; add one, named masks.")
    return {split: pair(images, masks) for split, (images, masks) in found.items() if images and masks}


def _names_split(path: Path, split: str, root: Path) -> bool:
    return split_in_path(path, root) == split and bool(SPLIT_OF_WORD.keys() & re.findall("[a-z]+", path.name.lower()))


def _images_and_masks(folders: list[Path]) -> tuple[Path | None, Path | None]:
    """By their usual names, or else by a word that only one of the folders has."""

    def pick(among: list[Path], names: tuple[str, ...], words: re.Pattern[str]) -> Path | None:
        usual = [path for name in names for path in among if path.name.lower() == name]
        worded = [path for path in among if words.search(path.name)]
        return usual[0] if usual else worded[0] if len(worded) == 1 else None

    masks = pick(folders, _MASK_FOLDERS, _MASK_WORDS)
    return pick([path for path in folders if path != masks], _IMAGE_FOLDERS, _IMAGE_WORDS), masks


def pair(image_folder: Path, mask_folder: Path, every_image: bool = True) -> list[Record]:
    images = by_stem(find_images(image_folder), image_folder)
    masks: dict[str, Path] = {}
    for name, path in by_stem(find_images(mask_folder), mask_folder).items():
        owner = name if name in images else _MASK_SUFFIX.sub("", name)
        if masks.setdefault(owner, path) != path:
            fault(path, f"{masks[owner]} and {path.name} are masks of the same image; keep one.")
    if not images.keys() & masks.keys():
        raise InputError(f"No image in {image_folder} has a mask in {mask_folder}; give each mask its image's name.")
    return join(images, masks, every_image)


def join(images: dict[str, Path], masks: dict[str, Path], every_image: bool = True) -> list[Record]:
    warn("Left out, for want of a mask", [path for name, path in images.items() if every_image and name not in masks])
    warn("Left out, for want of an image", [path for name, path in masks.items() if name not in images])
    return [Record(name, images[name], masks[name]) for name in sorted(images.keys() & masks.keys())]
