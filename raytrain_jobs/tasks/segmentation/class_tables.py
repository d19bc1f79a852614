"""The tables beside the data that name the classes, and perhaps their colours."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.config.text_files import read_json, read_text
from raytrain_jobs.data.listing import child, entries
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation import masks
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.masks import IGNORED, MaskLayout, MaskRecord

Colour = tuple[int, int, int]
_MOST_BYTES = 2**24
_VOID = ("void", "ignore", "__ignore__", "unlabeled", "unlabelled")
_TITLES = (("r", "red"), ("g", "green"), ("b", "blue"), ("name", "class_name", "label", "class"))
_ROBOFLOWS_TITLES = (("pixel value", "pixel_value", "value", "id"), _TITLES[3])
_NUMBER = r"\"?(\d{1,3})(?:[.,]0+(?![\d.]|,\d))?\"?"
_RGB = rf"{_NUMBER}[\s,;|]+{_NUMBER}[\s,;|]+{_NUMBER}"
_COLOUR_FIRST = re.compile(rf"{_RGB}[\s,;|]+(?P<name>.*[^\s,;|])[\s,;|]*")
_NAME_FIRST = re.compile(rf"(?P<name>.+?)[\s,;:|]+{_RGB}(?::.*|[\s,;|]*)")
_FOUR_NUMBERS = re.compile(rf"(?<![^\s,;:|]){_RGB}[\s,;|]+{_NUMBER}(?![^\s,;:|])")
_NAME_LISTS = ("id2label.json", "class_names.txt", "classes.txt")
_MOST_JSON_FILES, _MOST_JSON_BYTES = 10, 2**20
_MASKS_LOOKED_AT, _ENOUGH_MASKS = 50, 5


def with_table(layout: MaskLayout, root: Path, config: SegDataConfig, look_deeper: bool = False) -> MaskLayout:
    """With `look_deeper`, or for colour masks, the table may also lie in a folder above the first mask."""
    if config.has_listed_colours or config.mask_values == "alpha" or not (records := layout.sample_evenly(1)):
        return layout
    colours, need_a_table = sampled_colours(layout) if config.reading > 1 else (set(), False)
    above = [at for at in records[0].mask.parents if at.is_relative_to(root) and at != root][::-1]
    folders = [root, *above] if look_deeper or need_a_table else [root]
    for path, table in _colour_tables(folders, need_a_table, config):
        if not colours or colours & set(map(int.from_bytes, table)):
            return _with_colours(replace(layout, sources=[*layout.sources, path]), path, table, config)
        warn("Passed over, as the masks have none of its colours", [path])
    lists = (child(folder, *_NAME_LISTS) for folder in folders)
    numbered = [child(folder, "_classes.csv") for folder in (root, *above) if config.reading > 1]
    if need_a_table or not (listed := next(filter(None, [*lists, *numbered]), None)):
        return layout
    return replace(layout, class_names=_names_in(listed), sources=[*layout.sources, listed])


def sampled_colours(layout: MaskLayout) -> tuple[set[int], bool]:
    """The colours of a few masks, greys apart, and whether they stand for the classes; a palette has indices."""
    colours, coloured, grey = set[int](), 0, 0
    for record in layout.sample_evenly(_MASKS_LOOKED_AT):
        with suppress(InputError):  # the scan names the file
            mode = masks.mode_of(record.mask)
            present = np.unique(masks.read_colours(record.mask)).tolist() if mode.startswith(("RGB", "P")) else []
            colours |= (own := {colour for colour in present if not masks.is_grey(colour)})
            coloured += bool(own) and not mode.startswith("P")
            grey += not own and present != [0]
        if max(coloured, grey) >= _ENOUGH_MASKS:
            break
    return colours if coloured > grey or not coloured else set(), coloured > grey


def _names_in(path: Path) -> list[str]:
    if path.suffix.lower() == ".json":
        content = read_json(path)
        if not isinstance(content, dict) or content.keys() != {str(number) for number in range(len(content))}:
            raise InputError(f'{path} must name each of the classes "0", "1", "2"...; correct it.')
        return [str(content[str(number)]) for number in range(len(content))]
    lines = [line.strip() for line in read_text(path, _MOST_BYTES).split("\n")]
    if path.suffix.lower() == ".txt":
        return [line for line in lines if line not in ("", "__ignore__")]
    names: dict[int, str] = {}
    for number, line in enumerate(_in_plain_order(lines, _ROBOFLOWS_TITLES), start=1):
        row = re.fullmatch(rf"{_NUMBER}[\s,;]+(.+)", line)
        if line.strip() and not (row and names.setdefault(int(row[1]), row[2]) == row[2]):
            raise InputError(f"{path}, line {number}, is not a new pixel value and its class; write it as `1, road`.")
    if len(names) < 2:
        raise InputError(f"{path} lists fewer than two classes; write a line such as `1, road` for each.")
    return [names.get(value, f"class {value}") for value in range(max(names) + 1)]


def _unquoted(name: str) -> str:
    return next(csv.reader([name], delimiter="\t"))[0].strip()


def _colour_tables(
    folders: list[Path], with_json: bool, config: SegDataConfig
) -> Iterator[tuple[Path, dict[Colour, str]]]:
    for folder in folders:
        if path := child(folder, *masks.COLOUR_TABLES):
            yield path, read_colour_table(path, config.reading > 1)
        files = [path for path in entries(folder) if path.suffix.lower() == ".json"] if with_json else []
        for path in (path for path in files[:_MOST_JSON_FILES] if path.stat().st_size < _MOST_JSON_BYTES):
            if len(table := _colours_in(read_json(path), path)) > 1:
                yield path, table


def _colours_in(content: Any, path: Path) -> dict[Colour, str]:
    """From names to colours, from colours to names, or a list of entries with both; perhaps under one more key."""
    pairs = content.items() if isinstance(content, dict) else enumerate(content) if isinstance(content, list) else ()
    table: dict[Colour, str] = {}
    for key, value in pairs:
        entry = {str(field).lower(): of for field, of in value.items()} if isinstance(value, dict) else {"rgb": value}
        name = next((entry[field] for field in ("readable", "title", *_TITLES[3]) if field in entry), key)
        colour = next(filter(None, (_colour(entry.get(field)) for field in ("color", "colour", "rgb"))), None)
        if not colour and isinstance(value, str):
            name, colour = value, _colour(key)
        if colour and isinstance(value, dict) and not (isinstance(name, str) and name.strip()):
            name = f"class {key}"
        if colour and isinstance(name, str) and table.setdefault(colour, name.strip()) != name.strip():
            raise InputError(f"{path} gives {table[colour]} and {name} the same colour; correct it.")
        if not colour and isinstance(value, dict | list) and len(inner := _colours_in(value, path)) > 1:
            return inner
    return table


def _colour(value: object) -> Colour | None:
    if isinstance(value, str):
        digits = re.fullmatch(r"#([0-9a-f]{6})(?:[0-9a-f]{2})?", value.strip().lower())
        value = list(bytes.fromhex(digits[1])) if digits else [int(one) for one in re.findall(r"\d{1,4}", value)]
    if isinstance(value, list) and len(value) in (3, 4) and all(one in range(256) for one in value[:3]):
        return int(value[0]), int(value[1]), int(value[2])
    return None


def read_colour_table(path: Path, may_have_four_numbers: bool = True) -> dict[Colour, str]:
    """Columns by a header, or else lines of `R G B name`, `name,r,g,b` or CVAT's `name:r,g,b::`."""
    table: dict[Colour, str] = {}
    lines = _in_plain_order(read_text(path, _MOST_BYTES).split("\n"))
    for number, line in enumerate(_without_a_fourth_number(lines, path) if may_have_four_numbers else lines, start=1):
        line = line.strip()[:300]
        is_comment = line.startswith("#") and not re.match(r"#[A-Z/0]+[!?A] ", line)  # not a spreadsheet's #REF!
        match = None if is_comment else _COLOUR_FIRST.fullmatch(line) or _NAME_FIRST.fullmatch(line)
        if match is None:
            is_row = table or len(re.findall(r"(?<![\w-])\d+(?![\w-])", line)) > 1
            if is_row and line.strip(',;|\t "') and not is_comment:
                raise InputError(f"{path}, line {number}, is not a name and a colour; write it as `R G B name`.")
            continue
        name = _unquoted(match["name"])
        red, green, blue = map(int, match.groups()[:3] if match.re is _COLOUR_FIRST else match.groups()[1:])
        if max(red, green, blue) > 255 or table.setdefault((red, green, blue), name) != name:
            raise InputError(f"{path}, line {number}, has a colour that is taken or beyond 255; correct it.")
    if len(table) < 2:
        raise InputError(f"{path} lists fewer than two colours; write a line `R G B name` for each class.")
    return table


def _without_a_fourth_number(lines: list[str], path: Path) -> list[str]:
    """Where the rows have one, it is an opacity after the colour, or the row's number before it."""
    for at in (at for at, line in enumerate(lines) if re.search(r"\d[.,]\d+E\+\d", line) and line[0] != "#"):
        raise InputError(f"{path}, line {at + 1}, has a number with an exponent; write it as a whole number.")
    rows = {at: line[:300] for at, line in enumerate(lines) if re.search(_RGB, line[:300]) and not line.startswith("#")}
    found = {at: match for at, row in rows.items() if (match := _FOUR_NUMBERS.search(row))}
    names = {_FOUR_NUMBERS.sub("", rows[at], count=1).strip(",;:| \t") for at in found}
    if len(found) < max(2, len(rows) / 2) or len(names) < len(found):  # it is part of a name, as in `class 1`
        return lines
    firsts, lasts = ([int(match[group]) for match in found.values()] for group in (1, 4))
    is_counting = firsts == list(range(firsts[0], firsts[0] + len(found)))
    if set(lasts) == {255} or (set(lasts) == {0, 255} and lasts.count(0) == 1 and not is_counting):
        kept = r"\1 \2 \3"
    elif is_counting and not any(match.start() for match in found.values()):
        kept = r"\2 \3 \4"
    else:
        return lines
    for at in rows.keys() - found.keys():
        raise InputError(f"{path}, line {at + 1}, has not the four numbers of the other lines; correct it.")
    return [_FOUR_NUMBERS.sub(kept, line, count=1) for line in lines]


def _in_plain_order(lines: list[str], columns: Sequence[Sequence[str]] = _TITLES) -> list[str]:
    """Below a header, a row becomes these columns, such as `R G B name`, whatever others it has and their order."""
    for (number, line), delimiter in product(enumerate(lines[:20]), ",;\t|"):
        titles = [cell.strip(' "#').lower() for cell in line.split(delimiter)]
        found = [next((titles.index(word) for word in words if word in titles), None) for words in columns]
        if None not in found:
            reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
            rows = (next(reader([row[:1000]]), []) for row in lines[number + 1 :])
            plain = (" ".join(row[i].strip() for i in found if i is not None and i < len(row)) for row in rows)
            return [*[""] * (number + 1), *plain]
    return lines


def _are_indices(layout: MaskLayout, table: dict[Colour, str]) -> bool:
    """Whether a mask of one channel counts the table's lines. Else its greys are colours like any other."""
    records = list(islice(chain(*layout.splits.values()), 20)) if not layout.is_lazy else layout.sample_evenly(20)
    with suppress(InputError):  # the scan names the file
        return any(len(set(rgb)) > 1 for rgb in table) and not any(masks.has_colours(one.mask) for one in records)
    return False


def _with_colours(layout: MaskLayout, path: Path, table: dict[Colour, str], config: SegDataConfig) -> MaskLayout:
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
            return lookup[masks.read_mask(record.mask, record.page).clip(0, 2**16 - 1)]
        present, places = np.unique(colours := masks.read_colours(record.mask, record.page), return_inverse=True)
        places = places.reshape(colours.shape)  # flat in NumPy 1
        unknown = [tuple(colour.to_bytes(3)) for colour in present.tolist() if colour not in classes]
        if unknown and config.unknown_colors == "refuse":
            problem = f"{record.mask} has colours that {path.name} lacks: {name_some(unknown, 3)}"
            raise InputError(f"{problem}; add them, or set data.unknown_colors=ignore.")
        return np.array([classes.get(colour, IGNORED) for colour in present.tolist()], np.int32)[places]

    scope = (classes, config.unknown_colors, are_indices)
    return replace(layout, class_names=names, ignore=255, decode=decode, depends_on=scope, encoding="table")
