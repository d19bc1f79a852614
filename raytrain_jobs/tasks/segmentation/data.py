"""Checks a data set before training, and loads its samples."""

import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from raytrain_jobs.engine.task import Batch
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.layouts import Layout, Record
from raytrain_jobs.tasks.segmentation.masks import IGNORED, check_values, distinct_values, read_mask
from raytrain_jobs.vision.images import read_image
from raytrain_jobs.vision.splits import warn_of_shared_images

log = logging.getLogger(__name__)


def resolve_classes(config: Data, layout: Layout, train: list[Record], val: list[Record]) -> None:
    """Settles `classes` and `ignore`, and checks every mask against them."""
    warn_of_shared_images(train, val)
    records = train + val
    with ThreadPoolExecutor() as pool:
        values = list(pool.map(lambda record: distinct_values(read_mask(record.mask, record.image)), records))

    given_count = len(config.classes) if isinstance(config.classes, list) else config.classes
    if config.ignore == "auto":
        config.ignore = layout.ignore if given_count == "auto" or given_count <= layout.ignore else None
    trained = set().union(*values[: len(train)]) - {config.ignore}
    if len(trained) < 2:
        raise InputError(
            f"Apart from data.ignore ({config.ignore}), the training masks in {config.root} hold "
            f"{name_some(sorted(trained)) or 'no value'}, and two classes are needed. "
            "If 255 marks the foreground, save it as 1."
        )
    if config.classes == "auto" and layout.class_names:
        log.info(
            "Taking the classes to be %s, and %s to be ignored; data.classes and data.ignore change that.",
            name_some(layout.class_names),
            config.ignore,
        )
    if config.classes == "auto":
        config.classes = layout.class_names or _count_classes(set().union(*values) - {config.ignore}, config)
    if isinstance(config.classes, int):
        config.classes = [f"class {index}" for index in range(config.classes)]
    for record, present in zip(records, values, strict=True):
        check_values(present, record.mask, len(config.class_names), config.ignore)
    if not set().union(*values[len(train) :]) - {config.ignore}:
        raise InputError(f"Every pixel of the val masks is data.ignore ({config.ignore}); check that key.")


def _count_classes(present: set[int], config: Data) -> int:
    found = f"The masks in {config.root} hold the values {name_some(sorted(present), 8)}"
    if max(present) >= 4 * len(present) + 8:
        raise InputError(f"{found}, which do not look like classes 0, 1, 2...; renumber them, or set data.classes.")
    return max(present) + 1


def load_record(record: Record, config: Data) -> Batch:
    """image: uint8 [3, H, W]. mask: int64 [H, W]."""
    values = read_mask(record.mask, record.image)
    check_values(distinct_values(values), record.mask, len(config.class_names), config.ignore)
    values[values == config.ignore] = IGNORED
    return {"image": read_image(record.image), "mask": torch.from_numpy(values).long()}
