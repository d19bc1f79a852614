"""What the values in masks mean: from the evidence of all masks."""

from collections import Counter
from collections.abc import Callable, Collection
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
from scipy import ndimage

from raytrain_jobs.data.label_files import starts_with
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.masks import COLOUR_TABLES, IGNORED, MaskLayout, MaskRecord

STRAY = -2
_WHITE, _WHITE_16_BIT = 255, 2**16 - 1
_LEAST_EDGE_GREYS = 8
_MOST_EDGE_SHARE = 0.2
_MOST_STRAY_SHARE = 0.01
_MOST_LISTED_VALUES = 64
_LEAST_MASKS_TO_TELL = 10
_LEAST_COLOUR_SHARE = 0.0005
Pixels = list[Counter[int]]
"""For each record, the pixels of each value or class."""


def resolve_classes(config: SegDataConfig, layout: MaskLayout, records: list[MaskRecord], by_mask: Pixels) -> None:
    """Settles `mask_values`, `ignore` and `classes`."""
    names = layout.class_names if config.classes == "auto" else None
    given = names or config.classes
    count = len(given) if isinstance(given, list) else None if given == "auto" else given
    pixels, files = totals(by_mask)
    values = sorted(pixels.keys() - {IGNORED})
    if config.reading > 1 and layout.encoding == "values":
        _settle_negative_values(config, pixels)
        may_be_binary = config.mask_values == "auto" and count in (None, 2) and config.ignore != _WHITE
        if may_be_binary and _mix_ones_with_white(records, by_mask):
            config.mask_values = "nonzero"
        elif may_be_binary and _are_black_and_white(layout, records, by_mask):
            config.mask_values = "binary"
        odd = set() if count else _odd_values(by_mask, files, (config.ignore, layout.ignore))
        values = [value for value in values if value not in odd]
    if config.mask_values == "auto" and layout.encoding == "alpha":
        config.mask_values = "alpha"
        assume("The masks have one colour, so what is opaque in them is the foreground (data.mask_values).")
    if config.mask_values == "auto" and layout.encoding == "colours":
        config.mask_values = _proposed_colours(config, layout, records, by_mask)
    if config.mask_values == "auto":
        config.mask_values = _meaning(config, layout, count, values, pixels)
    if config.ignore == "auto":
        config.ignore = _void(config, layout, count, values)
    if isinstance(config.mask_values, list) and count not in (None, len(config.mask_values)):
        problem = f"data.mask_values is {config.mask_values}, but there are {count} classes"
        raise InputError(f"{problem}; give a value for each.")
    if config.mask_values in ("binary", "nonzero", "alpha"):
        if count not in (None, 2):
            problem = f"data.mask_values is {config.mask_values}, but there are {count} classes"
            raise InputError(f"{problem}; name two in data.classes.")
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
    if layout.encoding == "values":
        _name_odd_masks(config, records, by_mask)
        if config.mask_values != "binary":
            _name_hidden_jpegs(records)


def totals(by_mask: Pixels) -> tuple[Counter[int], Counter[int]]:
    """How many pixels, and how many masks, have each value."""
    pixels, files = Counter[int](), Counter[int]()
    for counts in by_mask:
        pixels.update(counts)
        files.update(counts.keys())
    return pixels, files


def _settle_negative_values(config: SegDataConfig, pixels: Counter[int]) -> None:
    if IGNORED in pixels:
        assume("Mask pixels of -1 or NaN are ignored.")
    if config.ignore == "auto" and (negative := [value for value, _ in pixels.most_common() if value < IGNORED]):
        config.ignore = negative[0]
        assume(f"The mask value {config.ignore} is negative, so it stands for no data (data.ignore).")


def _few(by_mask: Pixels) -> int:
    """So many masks may be odd ones. A small set cannot tell."""
    return max(1, len(by_mask) // 20) if len(by_mask) >= _LEAST_MASKS_TO_TELL else 0


def _mix_ones_with_white(records: list[MaskRecord], by_mask: Pixels) -> bool:
    """Most masks mark their foreground with 255, and the others with 1. Void would also lie beside a 1."""
    marks = [counts.keys() - {0, IGNORED} for counts in by_mask]
    ones = [record.mask for record, own in zip(records, marks, strict=True) if own == {1}]
    if not ones or marks.count({_WHITE}) <= len(ones) or any(own not in (set(), {1}, {_WHITE}) for own in marks):
        return False
    warn("Marked with 1 where most masks have 255; both are the foreground (data.mask_values)", ones)
    return True


def _are_black_and_white(layout: MaskLayout, records: list[MaskRecord], by_mask: Pixels) -> bool:
    """But for a few odd masks, or for the greys that resizing leaves at the edges."""
    pixels, files = totals(by_mask)
    greys = pixels.keys() - {0, _WHITE, IGNORED}
    if _WHITE not in pixels or not greys or not 0 < min(greys) <= max(greys) < _WHITE:
        return False
    odd = [record for record, counts in zip(records, by_mask, strict=True) if counts.keys() & greys]
    plain = sum(_WHITE in counts and not counts.keys() & greys for counts in by_mask)
    if 4 * len(odd) <= plain and max(files[value] for value in greys) <= 2 * _few(by_mask):
        assume(f"{plain} masks are black and white, so 255 is the foreground and not void (data.mask_values).")
        return True
    if len(greys) > 1 and max(greys) > 100 and all(_has_greys_only_at_edges(layout.decode(one)) for one in odd[:8]):
        assume("The masks are black and white, with greys at the edges, so 255 is the foreground (data.mask_values).")
        return True
    return False


def _has_greys_only_at_edges(mask: np.ndarray) -> bool:
    """A grey class would have an inside, or else lie apart from the white."""
    grey = (mask > 0) & (mask < _WHITE)
    darkest, brightest = ndimage.minimum_filter(mask, 3)[grey], ndimage.maximum_filter(mask, 3)[grey]
    return min(mask.shape) >= 8 and (darkest == brightest).mean() < 0.02 and (brightest > mask[grey]).mean() > 0.5


def _odd_values(by_mask: Pixels, files: Counter[int], void: Collection[object]) -> set[int]:
    """Those that only a few masks have, and that do not go on from the values of the rest."""
    values = sorted(files.keys() - {IGNORED, _WHITE_16_BIT, *void})
    usual = [value for value in values if files[value] > _few(by_mask)]
    if len(usual) < 2 or _are_even(values) or _are_even(sorted({*values, *files.keys() & {_WHITE}})):
        return set()
    last = usual[-1]
    while last + 1 in files:
        last += 1
    odd = {value for value in values if value > last} if _is_dense(usual) else {*values} - {*usual}
    return odd if sum(bool(counts.keys() & odd) for counts in by_mask) <= _few(by_mask) else set()


def _name_hidden_jpegs(records: list[MaskRecord]) -> None:
    """A Parquet cell has no extension to refuse it by, and a renamed file has a wrong one. A few tell of an export."""
    masks = [one.mask for one in records[:3] if one.mask.suffix.lower() in ("", ".png", ".jfif")]
    jpegs = [mask for mask in masks if starts_with(mask, rb"^\xff\xd8\xff")]
    warn("Stored as JPEG, whose compression invents labels; export this and the other masks as PNG", jpegs)


def _name_odd_masks(config: SegDataConfig, records: list[MaskRecord], by_mask: Pixels) -> None:
    def having(test: Callable[[set[int]], object]) -> list[Path]:
        values = (counts.keys() - {0, IGNORED} for counts in by_mask)
        return [record.mask for record, own in zip(records, values, strict=True) if own and test(own)]

    if config.mask_values == "binary":
        greyish = having(lambda own: own - {_WHITE})
        problem = "Values other than 0 and 255, of which those below 128 count as background (data.mask_values)"
        warn(problem, greyish if 4 * len(greyish) <= len(records) else having(lambda own: max(own) < 10))
    elif config.mask_values == "index":
        problem = "Only 0 and 255, which is read as void (if it is their foreground, set data.mask_values=nonzero)"
        white = having(lambda own: own == {_WHITE}) if config.ignore == _WHITE else []
        if white and len(white) > len(having(lambda own: _WHITE in own)) - len(white):
            warn(problem, white)
        numbered = having(lambda own: own == set(range(1, len(own) + 1)))
        counts = {max(own) for own in by_mask if own}
        if len(numbered) == len(having(bool)) and len(counts) > 2 and config.class_names[1] == "class 1":
            warn(
                "Each mask counts from 1, as if it numbered objects (data.mask_values=nonzero makes them one class)",
                [config.root],
            )
        files = totals(by_mask)[1]
        lone = {value for value in files if files[value] == 1 and 0 < value < len(config.class_names)}
        if len(lone) == 1 and _few(by_mask):
            warn(f"The only mask with the value {min(lone)}, which counts as a class", having(lone.__and__))


def _proposed_colours(
    config: SegDataConfig, layout: MaskLayout, records: list[MaskRecord], by_mask: Pixels
) -> list[str]:
    """Smoothed edges have many colours, and none of those has an inside."""
    if (first := records[0].mask).suffix.lower() in (".jpg", ".jpeg"):
        fix = "export the masks as PNG, or for one class on black set data.mask_values=binary"
        raise InputError(f"{first} is a JPEG, whose compression invents colours; {fix}.")

    def has_an_inside(colour: int) -> bool:
        record = max(zip(records, by_mask, strict=True), key=lambda pair: pair[1][colour])[0]
        area = layout.decode(record) == colour
        return ndimage.binary_erosion(area, np.ones((3, 3))).sum() > 0.05 * area.sum()

    pixels, files = totals(by_mask)
    least = _LEAST_COLOUR_SHARE * pixels.total()
    colours = [one for one, count in pixels.most_common(_MOST_LISTED_VALUES + 1) if count >= least or files[one] > 1]
    colours = sorted(filter(has_an_inside, colours) if len(pixels) > _LEAST_EDGE_GREYS else colours)
    if not 2 <= len(colours) <= _MOST_LISTED_VALUES:
        fix = f"list those of the classes in data.mask_values or {COLOUR_TABLES[0]}, with data.unknown_colors=ignore"
        raise InputError(f"The masks in {config.root} have {len(pixels)} colours; {fix}.")
    proposed = [f"#{colour:06x}" for colour in colours]
    assume(
        f"No table names the masks' colours, so each is a class: {name_some(proposed, 12)} (data.mask_values). "
        f"Name them in data.classes, or in a {COLOUR_TABLES[0]} with a line `R G B name` for each."
    )
    return proposed


def _is_dense(values: list[int]) -> bool:
    return not values or (values[0] >= 0 and values[-1] < 4 * len(values) + 8)


def _are_even(values: list[int]) -> bool:
    gaps = [high - low for low, high in pairwise(values)]
    return max(gaps, default=0) - min(gaps, default=0) <= 1


def _meaning(
    config: SegDataConfig, layout: MaskLayout, count: int | None, values: list[int], pixels: Counter[int]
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
    are_numbered = others and (_is_dense(below_void) if count is None else below_void[-1] < count)
    if are_numbered or {0, 1} <= {*values} or {1, 2} <= {*values}:
        return "index"
    if len(values) > _MOST_LISTED_VALUES:
        raise InputError(f"{found}, which do not look like classes 0, 1, 2...; set data.classes or data.mask_values.")
    if white in values and config.ignore == "auto" and not _are_even(values):
        fix = f"If {white} is a class, set data.ignore=none; if it is void, set data.ignore={white}"
        raise InputError(f"{found}. {fix}.")
    assume(f"The mask values {name_some(values, 8)} are the classes, in that order (data.mask_values).")
    return values


def _void(config: SegDataConfig, layout: MaskLayout, count: int | None, values: list[int]) -> int | None:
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


def classes_of(values: np.ndarray, config: SegDataConfig, layout: MaskLayout) -> np.ndarray:
    """Mask values as classes, IGNORED or STRAY."""
    count = len(config.class_names)
    if config.mask_values in ("binary", "alpha"):
        classes = np.where(values > _WHITE, STRAY, values > _WHITE // 2)
    elif config.mask_values == "nonzero":
        classes = np.where(values < 0, STRAY, values > 0)
    elif isinstance(config.mask_values, list):
        listed = [int(value[1:], 16) if isinstance(value, str) else value for value in config.mask_values]
        rest = IGNORED if config.unknown_colors == "ignore" and config.has_listed_colours else STRAY
        classes = np.select([values == value for value in listed], range(count), rest)
    elif _go_by_name(layout, config.class_names):
        places = {name: place for place, name in enumerate(config.class_names)}
        order = np.array([*(places.get(name, STRAY) for name in layout.class_names or []), STRAY])
        classes = order[values.clip(-1, len(order) - 1)]
    else:
        classes = np.where((values < 0) | (values >= count), STRAY, values)
    return np.where((values == IGNORED) | (values == config.ignore), IGNORED, classes)


def _go_by_name(layout: MaskLayout, trained: list[str]) -> bool:
    """Another export may list the classes otherwise. Where masks are only numbered, a new name is a renaming."""
    own = layout.class_names or []
    shared = set(own[1:]) & set(trained)
    is_moved = any(own.index(name) != trained.index(name) for name in shared)
    return own != trained and (is_moved or bool(shared and layout.depends_on))


def stray_fault(path: Path, strays: list[int], config: SegDataConfig, layout: MaskLayout) -> str:
    if config.has_listed_colours:
        problem = f"{path} has colours that data.mask_values lacks: {name_some([f'#{one:06x}' for one in strays], 3)}"
        return f"{problem}; add them, or set data.unknown_colors=ignore."
    own = layout.class_names or []
    if names := [own[value] for value in strays if 0 <= value < len(own)]:
        return f"{path} has the class {name_some(names, 3)}, which data.classes lacks; add it there."
    count = len(config.class_names)
    key = "data.mask_values" if isinstance(config.mask_values, list) else "data.classes"
    allowed = {"index": f"0 to {count - 1}", "binary": "0 to 255"}.get(str(config.mask_values), config.mask_values)
    return (
        f"{path} has the value {name_some(sorted(strays), 3)}, which is neither one of the {count} classes "
        f"({allowed}) nor data.ignore ({config.ignore}); correct the mask, {key} or data.ignore."
    )
