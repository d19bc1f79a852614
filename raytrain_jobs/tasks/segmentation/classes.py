"""What the values in masks mean: settled from the evidence of all masks, and then applied to each."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from raytrain_jobs.engine.findings import assume
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.masks import IGNORED
from raytrain_jobs.tasks.segmentation.records import Layout

STRAY = -2
_WHITE, _WHITE_16_BIT = 255, 2**16 - 1
_LEAST_EDGE_GREYS = 8
_MOST_EDGE_SHARE = 0.2
_MOST_STRAY_SHARE = 0.01
_MOST_LISTED_VALUES = 64


def resolve_classes(config: Data, layout: Layout, pixels: Counter[int], files: Counter[int]) -> None:
    """Settles `mask_values`, `ignore` and `classes`. The counters say how many pixels and masks have each value."""
    names = layout.class_names if config.classes == "auto" else None
    given = names or config.classes
    count = len(given) if isinstance(given, list) else None if given == "auto" else given
    values = sorted(pixels.keys() - {IGNORED})
    if config.mask_values == "auto":
        config.mask_values = _meaning(config, layout, count, values, pixels)
    if config.ignore == "auto":
        config.ignore = _void(config, layout, count, values)
    if isinstance(config.mask_values, list) and count not in (None, len(config.mask_values)):
        raise InputError(
            f"data.mask_values is {config.mask_values}, but there are {count} classes; give a value for each."
        )
    if config.mask_values == "binary":
        if count not in (None, 2):
            raise InputError(f"data.mask_values is binary, but there are {count} classes; name two in data.classes.")
        names = names or ["background", "foreground"]
    if config.classes == "auto":
        # One damaged mask must not make a hundred classes of the gap below its stray value.
        known = [value for value in values if value != config.ignore]
        labelled = [value for place, value in enumerate(known) if files[value] > 1 or value < 4 * place + 12]
        listed = config.mask_values if isinstance(config.mask_values, list) else range(max([1, *labelled]) + 1)
        config.classes = names or [f"class {value}" for value in listed]
        assume(f"The {len(config.classes)} classes are {name_some(config.classes)} (data.classes).")
    if isinstance(config.classes, int):
        config.classes = [f"class {index}" for index in range(config.classes)]


def _is_dense(values: list[int]) -> bool:
    return not values or (values[0] >= 0 and values[-1] < 4 * len(values) + 8)


def _are_even(values: list[int]) -> bool:
    gaps = [high - low for low, high in pairwise(values)]
    return max(gaps, default=0) - min(gaps, default=0) <= 1


def _meaning(
    config: Data, layout: Layout, count: int | None, values: list[int], pixels: Counter[int]
) -> Literal["index", "binary"] | list[int]:
    values = [value for value in values if value != config.ignore]
    white = _WHITE_16_BIT if _WHITE_16_BIT in values else _WHITE
    others = [value for value in values if value not in (0, white)]
    found = f"The masks in {config.root} hold the values {name_some(values, 8)}"
    if white in values and count in (None, 2) and config.ignore != white:
        between = sum(pixels[value] for value in others)
        is_smooth = len(others) > _MOST_LISTED_VALUES or (len(others) >= _LEAST_EDGE_GREYS and not _are_even(values))
        has_soft_edges = is_smooth and others[-1] > _WHITE / 2 and between < _MOST_EDGE_SHARE * pixels.total()
        if white == _WHITE and (not others or has_soft_edges):
            edges = ", with greys at the edges" if others else ""
            assume(f"The masks are black and white{edges}, so 255 is the foreground and not void (data.mask_values).")
            return "binary"
        if others and between < _MOST_STRAY_SHARE * pixels[white] and config.ignore == "auto":
            raise InputError(
                f"{found}, and nearly all pixels are 0 or {white}. If {white} is the foreground, set "
                f"data.mask_values=binary; if it is void, set data.ignore={white}."
            )
    below_void = [value for value in values if value != white]
    if count is not None and (layout.class_names or len(values) != count):
        return "index"
    if (
        (others and (_is_dense(below_void) if count is None else below_void[-1] < count))
        or {0, 1} <= {*values}
        or {1, 2} <= {*values}
    ):
        return "index"
    if len(values) > _MOST_LISTED_VALUES:
        raise InputError(f"{found}, which do not look like classes 0, 1, 2...; set data.classes or data.mask_values.")
    if white in values and config.ignore == "auto" and not _are_even(values):
        raise InputError(
            f"{found}. If {white} is a class, set data.ignore=none; if it is void, set data.ignore={white}."
        )
    assume(f"The mask values {name_some(values, 8)} are the classes, in that order (data.mask_values).")
    return values


def _void(config: Data, layout: Layout, count: int | None, values: list[int]) -> int | None:
    if config.mask_values != "index":
        return None
    if _WHITE_16_BIT in values:
        void: int | None = _WHITE_16_BIT
    else:
        highest = count - 1 if count else max([0, *(value for value in values if value != layout.ignore)])
        void = layout.ignore if layout.ignore is not None and highest < layout.ignore else None
    if void in values:
        assume(f"The mask value {void} lies beyond the classes, so it is void (data.ignore).")
    return void


def classes_of(values: np.ndarray, config: Data, layout: Layout) -> np.ndarray:
    """Mask values as classes, IGNORED or STRAY."""
    count = len(config.class_names)
    if config.mask_values == "binary":
        classes = np.where(values > _WHITE, STRAY, values > _WHITE // 2)
    elif isinstance(config.mask_values, list):
        classes = np.select([values == value for value in config.mask_values], range(count), STRAY)
    elif _go_by_name(layout, config.class_names):
        places = {name: place for place, name in enumerate(config.class_names)}
        order = np.array([*(places.get(name, STRAY) for name in layout.class_names or []), STRAY])
        classes = order[values.clip(-1, len(order) - 1)]
    else:
        classes = np.where((values < 0) | (values >= count), STRAY, values)
    return np.where((values == IGNORED) | (values == config.ignore), IGNORED, classes)


def _go_by_name(layout: Layout, trained: list[str]) -> bool:
    """Another export may list the classes otherwise. Where masks are only numbered, a new name is a renaming."""
    own = layout.class_names or []
    shared = set(own[1:]) & set(trained)
    is_moved = any(own.index(name) != trained.index(name) for name in shared)
    return own != trained and (is_moved or bool(shared and layout.depends_on))


def stray_fault(path: Path, strays: list[int], config: Data, layout: Layout) -> str:
    own = layout.class_names or []
    if names := [own[value] for value in strays if 0 <= value < len(own)]:
        return f"{path} has the class {name_some(names, 3)}, which data.classes lacks; add it there."
    count = len(config.class_names)
    allowed = {"index": f"0 to {count - 1}", "binary": "0 to 255"}.get(str(config.mask_values), config.mask_values)
    return (
        f"{path} has the value {name_some(sorted(strays), 3)}, which is neither one of the {count} classes "
        f"({allowed}) nor data.ignore ({config.ignore}); correct the mask, data.classes or data.ignore."
    )
