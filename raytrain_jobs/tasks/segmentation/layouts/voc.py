"""Pascal VOC, with or without SBD's augmented masks, and what labelling tools export in its shape."""

import unicodedata
from pathlib import Path, PureWindowsPath

from raytrain_jobs.config.text import read_text
from raytrain_jobs.engine.findings import assume, fault, warn
from raytrain_jobs.engine.listing import IMAGE_SUFFIXES
from raytrain_jobs.errors import name_some
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.layouts.folders import join
from raytrain_jobs.tasks.segmentation.layouts.tables import with_table
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.images import by_stem, find_images
from raytrain_jobs.vision.layouts import SPLIT_SPELLINGS, child

VOC_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)


def read(root: Path, config: Data) -> Layout | None:
    for inner in ("VOCdevkit", "VOC2012"):
        root = child(root, inner) or root
    image_folder, plain, augmented = (
        child(root, name) for name in ("JPEGImages", "SegmentationClass", "SegmentationClassAug")
    )
    if not image_folder or not (plain or augmented):
        return None
    images, masks = by_stem(find_images(image_folder), image_folder), dict[str, Path]()
    for folder in filter(None, (augmented, plain)):  # VOC's own masks are the finer ones
        masks |= by_stem(find_images(folder), folder)
    folder_of_lists = child(child(root, "ImageSets"), "Segmentation")
    lists = {
        split: child(folder_of_lists, *(f"{word}.txt" for word in words)) for split, words in SPLIT_SPELLINGS.items()
    }
    listed = {split: _listed_names(path, images) for split, path in lists.items() if path}
    if augmented:
        lists["train"] = child(folder_of_lists, "train_aug.txt", "trainaug.txt", "aug.txt")
        names = {
            *listed.get("train", []),
            *(_listed_names(lists["train"], images) if lists["train"] else masks.keys() & images.keys()),
        }
        listed["train"] = sorted(names - {*listed.get("val", []), *listed.get("test", [])})
        assume(f"Training on {augmented.name} too, without the validation images that SBD also labels.")
    splits = {} if listed else {"train": join(images, masks, every_image=False)}  # most VOC images have no mask
    for split, wanted in listed.items():
        missing = [name for name in wanted if name not in images or name not in masks]
        if missing and not (split == "test" and missing == wanted):  # the official test images have no labels
            fault(
                lists[split],
                f"{lists[split]} lists {name_some(missing)}, without an image in {image_folder.name} and a mask; "
                "add the files or remove the lines.",
            )
        splits[split] = [Record(name, images[name], masks[name]) for name in wanted if name in images and name in masks]
    used = {record.name for records in splits.values() for record in records}
    warn("Left out, as no list names them", [masks[name] for name in sorted((masks.keys() & images.keys()) - used)])
    return with_table(Layout(splits, VOC_CLASSES.split()), root, config)


def _listed_names(path: Path, images: dict[str, Path]) -> list[str]:
    """A line is a name, or the paths of an image and its mask. The order of the lines does not matter."""
    names = set()
    for line in read_text(path).split("\n"):
        entry = unicodedata.normalize("NFC", line.strip().strip('"'))
        if entry and entry not in images and not entry.startswith("#"):
            first = PureWindowsPath(entry.split()[0])  # which reads both kinds of slash
            names.add(first.stem if first.suffix.lower() in IMAGE_SUFFIXES else entry)
        elif entry in images:
            names.add(entry)
    return sorted(names)
