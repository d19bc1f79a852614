"""What the values in masks mean: from a table beside the data, or from the evidence of all masks."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Literal

import numpy as np

from raytrain_jobs.config.text_files import read_json, read_text
from raytrain_jobs.data.listing import child
from raytrain_jobs.data.validation import assume
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation import masks
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.masks import IGNORED, MaskLayout, MaskRecord

STRAY = -2
_WHITE, _WHITE_16_BIT = 255, 2**16 - 1
_LEAST_EDGE_GREYS = 8
_MOST_EDGE_SHARE = 0.2
_MOST_STRAY_SHARE = 0.01
_MOST_LISTED_VALUES = 64
Colour = tuple[int, int, int]
_MOST_BYTES = 2**24
_VOID = ("void", "ignore", "__ignore__", "unlabeled", "unlabelled")
_TITLES = (("r", "red"), ("g", "green"), ("b", "blue"), ("name", "class_name", "label", "class"))
_NUMBER = r"\"?(\d{1,3})(?:[.,]0+(?![\d.]|,\d))?\"?"
_RGB = rf"{_NUMBER}[\s,;|]+{_NUMBER}[\s,;|]+{_NUMBER}"
_COLOUR_FIRST = re.compile(rf"{_RGB}[\s,;|]+(?P<name>.*[^\s,;|])[\s,;|]*")
_NAME_FIRST = re.compile(rf"(?P<name>.+?)[\s,;:|]+{_RGB}(?::.*|[\s,;|]*)")


def resolve_classes(config: SegDataConfig, layout: MaskLayout, pixels: Counter[int], files: Counter[int]) -> None:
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
        problem = f"data.mask_values is {config.mask_values}, but there are {count} classes"
        raise InputError(f"{problem}; give a value for each.")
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


def _go_by_name(layout: MaskLayout, trained: list[str]) -> bool:
    """Another export may list the classes otherwise. Where masks are only numbered, a new name is a renaming."""
    own = layout.class_names or []
    shared = set(own[1:]) & set(trained)
    is_moved = any(own.index(name) != trained.index(name) for name in shared)
    return own != trained and (is_moved or bool(shared and layout.depends_on))


def stray_fault(path: Path, strays: list[int], config: SegDataConfig, layout: MaskLayout) -> str:
    own = layout.class_names or []
    if names := [own[value] for value in strays if 0 <= value < len(own)]:
        return f"{path} has the class {name_some(names, 3)}, which data.classes lacks; add it there."
    count = len(config.class_names)
    allowed = {"index": f"0 to {count - 1}", "binary": "0 to 255"}.get(str(config.mask_values), config.mask_values)
    return (
        f"{path} has the value {name_some(sorted(strays), 3)}, which is neither one of the {count} classes "
        f"({allowed}) nor data.ignore ({config.ignore}); correct the mask, data.classes or data.ignore."
    )


def with_table(layout: MaskLayout, root: Path, config: SegDataConfig) -> MaskLayout:
    if path := child(root, *masks.COLOUR_TABLES):
        return _with_colours(layout, path, config)
    if path := child(root, "id2label.json"):
        content = read_json(path)
        if not isinstance(content, dict) or content.keys() != {str(number) for number in range(len(content))}:
            raise InputError(f'{path} must name each of the classes "0", "1", "2"...; correct it.')
        return replace(layout, class_names=[str(content[str(number)]) for number in range(len(content))])
    if path := child(root, "class_names.txt", "classes.txt"):
        lines = (line.strip() for line in read_text(path, _MOST_BYTES).split("\n"))
        return replace(layout, class_names=[line for line in lines if line not in ("", "__ignore__")])
    return layout


def read_colour_table(path: Path) -> dict[Colour, str]:
    """Columns by a header, or else lines of `R G B name`, `name,r,g,b` or CVAT's `name:r,g,b::`."""
    table: dict[Colour, str] = {}
    for number, line in enumerate(_in_plain_order(read_text(path, _MOST_BYTES).split("\n")), start=1):
        line = line.strip()[:300]
        is_comment = line.startswith("#") and not re.match(r"#[A-Z/0]+[!?A] ", line)  # not a spreadsheet's #REF!
        match = None if is_comment else _COLOUR_FIRST.fullmatch(line) or _NAME_FIRST.fullmatch(line)
        if match is None:
            is_row = table or len(re.findall(r"(?<![\w-])\d+(?![\w-])", line)) > 1
            if is_row and line.strip(',;|\t "') and not is_comment:
                raise InputError(f"{path}, line {number}, is not a name and a colour; write it as `R G B name`.")
            continue
        name = next(csv.reader([match["name"]], delimiter="\t"))[0].strip()
        red, green, blue = map(int, match.groups()[:3] if match.re is _COLOUR_FIRST else match.groups()[1:])
        if max(red, green, blue) > 255 or table.setdefault((red, green, blue), name) != name:
            raise InputError(f"{path}, line {number}, has a colour that is taken or beyond 255; correct it.")
    if len(table) < 2:
        raise InputError(f"{path} lists fewer than two colours; write a line `R G B name` for each class.")
    return table


def _in_plain_order(lines: list[str]) -> list[str]:
    """Below a header, a row becomes `R G B name`, whatever its columns and their order."""
    for (number, line), delimiter in product(enumerate(lines[:20]), ",;\t|"):
        titles = [cell.strip(' "#').lower() for cell in line.split(delimiter)]
        found = [next((titles.index(word) for word in words if word in titles), None) for words in _TITLES]
        if None not in found:
            reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
            rows = (next(reader([row[:1000]]), []) for row in lines[number + 1 :])
            plain = (" ".join(row[i].strip() for i in found if i is not None and i < len(row)) for row in rows)
            return [*[""] * (number + 1), *plain]
    return lines


def _are_indices(layout: MaskLayout, table: dict[Colour, str]) -> bool:
    """Whether a mask of one channel counts the table's lines. Else its greys are colours like any other."""
    records = [record for records in layout.splits.values() for record in records][:20]
    with suppress(InputError):  # the scan names the file
        return any(len(set(rgb)) > 1 for rgb in table) and not any(masks.has_colours(one.mask) for one in records)
    return False


def _with_colours(layout: MaskLayout, path: Path, config: SegDataConfig) -> MaskLayout:
    table = read_colour_table(path)
    names = list(dict.fromkeys(table.values()))
    # With one other class, the unlabelled pixels are what it is to be told from.
    void = [name for name in names if name.lower() in _VOID and len(names) > 2 and config.ignore is not None]
    names = [name for name in names if name not in void]
    if void:
        assume(f"The colour of {name_some(void)} in {path.name} is ignored; data.ignore=none makes it a class.")
    classes = {int.from_bytes(rgb): IGNORED if name in void else names.index(name) for rgb, name in table.items()}
    are_indices = _are_indices(layout, table)

    def decode(record: MaskRecord) -> np.ndarray:
        if are_indices and not masks.has_colours(record.mask):
            lookup = np.array([*classes.values(), *range(len(classes), 2**16)], np.int32)
            return lookup[masks.read_mask(record.mask).clip(0, 2**16 - 1)]
        present, places = np.unique(colours := masks.read_colours(record.mask), return_inverse=True)
        places = places.reshape(colours.shape)  # flat in NumPy 1
        unknown = [tuple(colour.to_bytes(3)) for colour in present.tolist() if colour not in classes]
        if unknown and config.unknown_colors == "refuse":
            problem = f"{record.mask} has colours that {path.name} lacks: {name_some(unknown, 3)}"
            raise InputError(f"{problem}; add them, or set data.unknown_colors=ignore.")
        return np.array([classes.get(colour, IGNORED) for colour in present.tolist()], np.int32)[places]

    return replace(layout, class_names=names, decode=decode, depends_on=(classes, config.unknown_colors, are_indices))
