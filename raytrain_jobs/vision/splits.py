"""Train, validation and test splits of records that have a `name`."""

import hashlib
import logging
from pathlib import Path
from typing import Protocol, TypeVar

from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.vision.config import SplitDataSection
from raytrain_jobs.vision.images import is_hidden

log = logging.getLogger(__name__)

SPLIT_SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def image(self) -> Path: ...


R = TypeVar("R", bound=Named)


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that the folder has, in any case."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    present = {entry.name.lower(): entry for entry in entries if not is_hidden(entry.name)}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def pick_split(splits: dict[str, list[R]], split: str, config: SplitDataSection) -> list[R]:
    """Where the data has no validation split, one is taken from the training images, never from test."""
    if split == "all":
        return [record for records in splits.values() for record in records]
    if splits.get("val") and config.val_fraction is not None:
        log.warning("data.val_fraction is set, so the data's own validation split is not used.")
    if splits.get("train") and (not splits.get("val") or config.val_fraction is not None):
        splits = splits | _split_off_validation(splits["train"], config)
    if not splits.get(split):
        present = ", ".join(name for name, records in splits.items() if records) or "none"
        raise InputError(
            f"{config.root} has no labelled {split} split (it has: {present}); check data.root, or use --split all."
        )
    return splits[split]


def warn_of_shared_images(train: list[R], val: list[R]) -> None:
    if shared := sorted({record.image for record in train} & {record.image for record in val}):
        log.warning("In both train and val, which flatters the score: %s.", name_some([path.name for path in shared]))


def _split_off_validation(records: list[R], config: SplitDataSection) -> dict[str, list[R]]:
    """By a hash of the name, so that an image stays on its side as others are added."""
    if len(records) < 2:
        raise InputError(f"{config.root} has one labelled image; add more, to have one to validate on.")
    draws = [_draw(record.name) for record in records]
    threshold = min(max(config.val_fraction or 0.1, min(draws)), sorted(draws)[-2])  # neither side is empty
    val = [record for record, draw in zip(records, draws, strict=True) if draw <= threshold]
    train = [record for record, draw in zip(records, draws, strict=True) if draw > threshold]
    log.info("Validating on %d of the %d training images (data.val_fraction).", len(val), len(records))
    return {"train": train, "val": val}


def _draw(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:6]) / 2**48
