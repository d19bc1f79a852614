"""The file beside a data set that names its classes, and perhaps gives their colours."""

import csv
import re
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from raytrain_jobs.config.text import read_json, read_text
from raytrain_jobs.engine.findings import assume
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.segmentation.config import Data
from raytrain_jobs.tasks.segmentation.masks import COLOUR_TABLES, IGNORED, has_colours, read_colours, read_mask
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.layouts import child

Colour = tuple[int, int, int]
_MOST_BYTES = 2**24
_VOID = ("void", "ignore", "__ignore__", "unlabeled", "unlabelled")
_TITLES = (("r", "red"), ("g", "green"), ("b", "blue"), ("name", "class_name", "label", "class"))
_NUMBER = r"\"?(\d{1,3})(?:[.,]0+(?![\d.]|,\d))?\"?"
_RGB = rf"{_NUMBER}[\s,;|]+{_NUMBER}[\s,;|]+{_NUMBER}"
_COLOUR_FIRST = re.compile(rf"{_RGB}[\s,;|]+(?P<name>.*[^\s,;|])[\s,;|]*")
_NAME_FIRST = re.compile(rf"(?P<name>.+?)[\s,;:|]+{_RGB}(?::.*|[\s,;|]*)")


def with_table(layout: Layout, root: Path, config: Data) -> Layout:
    if path := child(root, *COLOUR_TABLES):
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
            rows = (
                next(csv.reader([row[:1000]], delimiter=delimiter, skipinitialspace=True), [])
                for row in lines[number + 1 :]
            )
            return [""] * (number + 1) + [
                " ".join(row[i].strip() for i in found if i is not None and i < len(row)) for row in rows
            ]
    return lines


def _are_indices(layout: Layout, table: dict[Colour, str]) -> bool:
    """Whether a mask of one channel counts the table's lines. Else its greys are colours like any other."""
    records = [record for records in layout.splits.values() for record in records][:20]
    with suppress(InputError):  # the scan names the file
        return any(len(set(colour)) > 1 for colour in table) and not any(has_colours(record.mask) for record in records)
    return False


def _with_colours(layout: Layout, path: Path, config: Data) -> Layout:
    table = read_colour_table(path)
    names = list(dict.fromkeys(table.values()))
    # With one other class, the unlabelled pixels are what it is to be told from.
    void = [name for name in names if name.lower() in _VOID and len(names) > 2 and config.ignore is not None]
    names = [name for name in names if name not in void]
    if void:
        assume(f"The colour of {name_some(void)} in {path.name} is ignored; data.ignore=none makes it a class.")
    classes = {
        red << 16 | green << 8 | blue: IGNORED if name in void else names.index(name)
        for (red, green, blue), name in table.items()
    }

    are_indices = _are_indices(layout, table)

    def decode(record: Record) -> np.ndarray:
        if are_indices and not has_colours(record.mask):
            lookup = np.array([*classes.values(), *range(len(classes), 2**16)], np.int32)
            return lookup[read_mask(record.mask).clip(0, 2**16 - 1)]
        present, places = np.unique(read_colours(record.mask), return_inverse=True)
        unknown = [tuple(colour.to_bytes(3)) for colour in present.tolist() if colour not in classes]
        if unknown and config.unknown_colors == "refuse":
            raise InputError(
                f"{record.mask} has colours that {path.name} lacks: {name_some(unknown, 3)}; add them, or set "
                "data.unknown_colors=ignore."
            )
        return np.array([classes.get(colour, IGNORED) for colour in present.tolist()], np.int32)[places]

    return replace(layout, class_names=names, decode=decode, depends_on=(classes, config.unknown_colors, are_indices))
