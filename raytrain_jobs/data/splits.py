"""Train, validation and test splits of records that have a `name`."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError

FRAME_NAMES = r"(.+)[_-]\w?\d+(\.\w+)?$"
_LEAST_FRAMES_A_VIDEO = 10


class NamedImage(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def image(self) -> Path: ...


R = TypeVar("R", bound=NamedImage)


@dataclass(frozen=True)
class Layout(Generic[R]):
    """A data set as its format gives it, before a validation split is made."""

    splits: dict[str, list[R]]
    format: str = field(default="auto", kw_only=True)
    sources: Sequence[Path] = field(default=(), kw_only=True)
    """The label files, tables and lists that were read, as far as the records do not name them."""


def settle_splits(splits: dict[str, list[R]], config: ImageDataSection) -> dict[str, list[R]]:
    """Where the data has no validation split, one is taken from the training images, never from test."""
    splits = {split: records for split, records in splits.items() if records}
    if config.train_on != "train" and config.train_on in splits:
        splits["train"] = splits.pop(config.train_on)
    elif config.train_on != "train":
        splits.pop("train", None)
    if "train" not in splits:
        return splits
    if "val" not in splits or config.val_fraction is not None:
        if "val" in splits:
            assume("data.val_fraction is set, so the data's own validation split is not used.")
        return splits | _split_off_validation(splits["train"], config)
    if config.group_by:
        train, val = ({_group(record.name, config) for record in splits[split]} for split in ("train", "val"))
        shared = sorted(train & val)
        warn("The data's own train and val splits share these groups (data.val_fraction splits anew)", shared)
    return splits


def pick_split(splits: dict[str, list[R]], split: str, config: ImageDataSection) -> list[R]:
    if split == "all":
        distinct = {record.image: record for records in splits.values() for record in records}
        return sorted(distinct.values(), key=lambda record: record.name)
    if split not in splits:
        fix = f"set data.train_on={next(iter(splits))}" if split == "train" and splits else "use --split all"
        problem = f"{config.root} has no labelled {split} split (it has: {', '.join(splits) or 'none'})"
        raise InputError(f"{problem}; check data.root, or {fix}.")
    return splits[split]


def _split_off_validation(records: list[R], config: ImageDataSection) -> dict[str, list[R]]:
    """By a hash of the name, so that an image stays on its side as others are added."""
    if len(records) == 1:
        return {"train": records, "val": records}
    draws = [_draw(_group(record.name, config)) for record in records]
    if len(distinct := sorted(set(draws))) < 2:
        raise InputError(f"data.group_by is {config.group_by!r}, which puts all images in one group; change it.")
    threshold = min(max(config.val_fraction or 0.1, distinct[0]), distinct[-2])  # neither side is empty
    val = [record for record, draw in zip(records, draws, strict=True) if draw <= threshold]
    train = [record for record, draw in zip(records, draws, strict=True) if draw > threshold]
    assume(f"Validating on {len(val)} of the {len(records)} training images (data.val_fraction).")
    if not config.group_by and _look_like_frames(records):
        risk = "The names look like frames of videos, and neighbouring frames on both sides flatter the score."
        assume(f"{risk} If they are, set data.group_by=prefix.")
    return {"train": train, "val": val}


def _look_like_frames(records: list[R]) -> bool:
    videos = Counter(match[1] for record in records if (match := re.search(FRAME_NAMES, record.name)))
    return sum(count >= _LEAST_FRAMES_A_VIDEO for count in videos.values()) > 1


def _group(name: str, config: ImageDataSection) -> str:
    if config.group_by is None:
        return name
    pattern = {"prefix": FRAME_NAMES, "folder": r"(.*)/"}.get(config.group_by, config.group_by)
    if (match := re.search(pattern, name)) is None:
        raise InputError(f"data.group_by is {config.group_by!r}, which finds no group in {name!r}; change it.")
    return match[min(1, match.re.groups)] or ""


def _draw(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:6]) / 2**48
