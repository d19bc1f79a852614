"""Cityscapes, with its 19 evaluated classes."""

from pathlib import Path

import numpy as np

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.layouts.folders import join
from raytrain_jobs.tasks.segmentation.masks import IGNORED, read_mask
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.images import by_stem, find_images
from raytrain_jobs.vision.layouts import child, split_folders

_CLASSES = (
    "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky,person,rider,"
    "car,truck,bus,train,motorcycle,bicycle"
)
_IDS = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]


def read(root: Path, config: Data) -> Layout | None:
    images, masks = (split_folders(child(root, name)) for name in ("leftImg8bit", "gtFine"))
    splits: dict[str, list[Record]] = {}
    for split in ("train", "val"):  # the test masks hold no labels
        if split in images and split in masks:
            files = by_stem(find_images(masks[split]), masks[split])
            labels = _ending_in(files, "_gtFine_labelTrainIds") | _ending_in(files, "_gtFine_labelIds")
            splits[split] = join(_ending_in(by_stem(find_images(images[split]), images[split]), "_leftImg8bit"), labels)
    return Layout(splits, _CLASSES.split(","), decode=_decode) if splits else None


def _ending_in(files: dict[str, Path], ending: str) -> dict[str, Path]:
    return {name.removesuffix(ending): path for name, path in files.items() if name.endswith(ending)}


def _decode(record: Record) -> np.ndarray:
    values = read_mask(record.mask)
    if record.mask.stem.endswith("TrainIds"):
        return values
    if values.min() < 0 or values.max() > 255:
        raise InputError(f"{record.mask} has values beyond Cityscapes' label ids; export it again.")
    classes = np.full(256, IGNORED, np.int32)
    classes[_IDS] = range(len(_IDS))
    return classes[values]
