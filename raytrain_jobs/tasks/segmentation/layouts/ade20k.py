"""ADE20K scene parsing, in which 0 is unlabelled and the 150 classes start at 1."""

from pathlib import Path

from raytrain_jobs.config.text import read_text
from raytrain_jobs.engine.findings import assume
from raytrain_jobs.engine.listing import files_below
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.layouts.folders import paired_splits
from raytrain_jobs.tasks.segmentation.masks import read_mask
from raytrain_jobs.tasks.segmentation.records import Layout
from raytrain_jobs.vision.layouts import child

_CLASS_COUNT = 150


def read(root: Path, config: Data) -> Layout | None:
    masks = child(root, "annotations")
    if not masks or not (config.format == "ade20k" or next(files_below(masks), masks).name.startswith("ADE_")):
        return None
    if not (splits := paired_splits(root)):
        return None
    names = [f"class {number + 1}" for number in range(_CLASS_COUNT)]
    if table := child(root, "objectInfo150.txt") or child(root.parent, "objectInfo150.txt"):
        rows = (line.split("\t") for line in read_text(table).split("\n"))
        names = [row[-1].strip() for row in rows if row[0].strip().isdigit()]
        if len(names) != _CLASS_COUNT:
            raise InputError(f"{table} names {len(names)} classes, not {_CLASS_COUNT}; restore it.")
    assume("As in ADE20K, the mask value 0 is ignored, and 1 is the first class; data.format=folders keeps 0.")
    return Layout(splits, names, decode=lambda record: read_mask(record.mask) - 1)
