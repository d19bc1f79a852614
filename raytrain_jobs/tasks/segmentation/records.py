"""What every layout is read into."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain_jobs.tasks.segmentation.masks import read_mask


@dataclass(frozen=True)
class Record:
    name: str
    image: Path
    mask: Path
    """The file that holds its labels."""


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[Record]]
    class_names: list[str] | None = None
    ignore: int | None = 255
    decode: Callable[[Record], np.ndarray] = lambda record: read_mask(record.mask)
    """A record's mask values, [H, W]. It may itself mark pixels as IGNORED."""
    depends_on: object = None
    """What else than the record's files the values follow from."""
    format: str = "auto"
