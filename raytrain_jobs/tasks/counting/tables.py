"""Tables of coordinates, as labelling tools and spreadsheets save them: their columns, rows and numbers."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.data.validation import assume
from raytrain_jobs.errors import InputError

Row = dict[str, str]
_TITLES = {
    "image": "image imagename imagepath img file filename path imageid imagefile imgname filepath photo frame name",
    "x": "x cx xc xcenter xcentre centerx centrex centroidx pointx xcoord axis1",
    "y": "y cy yc ycenter ycentre centery centrey centroidy pointy ycoord axis0",
    "left": "xmin x1 left xtl bboxx minx",
    "top": "ymin y1 top ytl bboxy miny",
    "right": "xmax x2 right xbr maxx",
    "bottom": "ymax y2 bottom ybr maxy",
    "width": "bboxwidth boxwidth bboxw w width",
    "height": "bboxheight boxheight bboxh h height",
    "category": "category class label classname labelname celltype species",
    "split": "split",
}
_PLACES = (("x", "y"), ("left", "top", "right", "bottom"), ("left", "top", "width", "height"))
_BLANK = {"", "na", "n/a", "nan", "null", "none", "-"}
_MOST_TITLE_LINES = 20


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[str]
    header_line: int
    delimiter: str
    columns: dict[str, int]
    titles: list[str]
    first_line: int = 1
    """The number of the first of `lines`: 0 for a header that the file lacks."""

    @cached_property
    def place(self) -> tuple[str, ...]:
        """The columns that say where an object is."""
        return next(names for names in _PLACES if self.columns.keys() >= {*names})

    @cached_property
    def has_sides(self) -> bool:
        """Whether x and y come with a width and a height, and may be a box's corner."""
        is_plain = "x" in self.place and _plain(self.titles[self.columns["x"]]) == "x"
        return is_plain and self.columns.keys() >= {"width", "height"}

    def rows(self, is_wary: bool) -> list[tuple[int, Row]]:
        """With their line numbers. Only if `is_wary` are stray quotes, commas and dots looked for."""
        rows = list(self._rows(is_wary))
        _refuse_ambiguous_marks(self.path, [(line, row[name]) for line, row in rows for name in self.place], is_wary)
        if any(line.strip(',;\t| "') for line in self.lines[: self.header_line]):
            assume(f"What {self.path.name} has above its header, in line {self.header_line + 1}, is taken for a title.")
        return rows

    def _rows(self, is_wary: bool) -> Iterator[tuple[int, Row]]:
        text = io.StringIO("\n".join(self.lines[self.header_line :]))
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True)
        line = start = self.header_line + self.first_line
        try:
            width = len(next(reader))
            line = start + reader.line_num
            for cells in reader:
                if is_wary and any(self._holds_rows(cell) for cell in cells if "\n" in cell):
                    problem = "opens a quote that takes in the rows below it"
                    raise InputError(f'{self.path}, line {line}, {problem}; close it, or remove the ".')
                cells = [cell.strip() for cell in cells]
                if any(cells[width:]) or (is_wary and self._has_spilt(cells, width)):
                    fix = f"quote those that hold {self.delimiter!r}, and write numbers without it"
                    raise InputError(f"{self.path}, line {line}, has more cells than the header; {fix}.")
                row = {name: cells[index] if index < len(cells) else "" for name, index in self.columns.items()}
                is_header = row[self.place[0]][:1].isalpha() and _columns(cells) == self.columns
                if any(cells) and not is_header:  # files pasted together repeat their header
                    yield line, row
                line = start + reader.line_num
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}, is not CSV ({error}); check its quotes.") from error

    def _holds_rows(self, cell: str) -> bool:
        """A note may have several lines, but none of them has two cells that are numbers or blank."""
        lines = (line.split(self.delimiter) for line in cell.split("\n"))
        return any(sum(bool(re.fullmatch(r"[-+\d.,%\s]*", one)) for one in cells) > 1 for cells in lines)

    def _has_spilt(self, cells: list[str], width: int) -> bool:
        """An unquoted 1,024 moves the cells after it along, which a blank last column hides."""
        first, last = (pick(self.columns[name] for name in self.place) for pick in (min, max))
        if self.delimiter != "," or len(cells) <= last + 1 or not re.fullmatch(r"[\d.]+", cells[last + 1]):
            return False
        group = r"\d{3}(\.\d+)?" if len(cells) > width else r"0\d\d(\.\d+)?"
        pairs = pairwise(cells[first : last + 2])
        return any(re.fullmatch(r"[1-9]\d?", one) and re.fullmatch(group, other) for one, other in pairs)

    def numbers(self, row: Row, where: str) -> tuple[float, float, float, float] | None:
        """x and y, then any width and height that leave them in doubt. None for the row of an empty image."""
        if {row[name].lower() for name in self.place} <= _BLANK:
            return None
        x, y, *rest = (number(row[name], name, where) for name in self.place)
        if "right" in self.place:
            return (x + rest[0]) / 2, (y + rest[1]) / 2, 0, 0
        if rest:
            return x + rest[0] / 2, y + rest[1] / 2, 0, 0
        if self.has_sides:
            with suppress(InputError):  # a point needs neither
                return x, y, number(row["width"], "width", where), number(row["height"], "height", where)
        return x, y, 0, 0

    def says_percent(self, rows: list[tuple[int, Row]]) -> bool:
        return "%" in self.titles[self.columns[self.place[0]]] or any("%" in row[self.place[0]] for _, row in rows)


def find_table(path: Path, needs_image: bool = True) -> Table | None:
    """None without a header that names the coordinates."""
    lines = read_text(path).split("\n")
    for line_number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in ",;\t|" if needs_image else ",;\t| ":
            columns = _columns(titles := next(csv.reader([line[:10_000]], delimiter=delimiter), []))
            if any(columns.keys() >= {*names} for names in _PLACES) and ("image" in columns or not needs_image):
                return Table(path, lines, line_number, delimiter, columns, titles)
    return None


def _plain(title: str) -> str:
    return re.sub(r"\(.*\)|\[(px|%)\]|[\W_]", "", title.lower())


def _columns(cells: list[str]) -> dict[str, int]:
    titles = [_plain(cell) for cell in cells]
    found = {column: [titles.index(one) for one in names.split() if one in titles] for column, names in _TITLES.items()}
    return {column: places[0] for column, places in found.items() if places}


def _refuse_ambiguous_marks(path: Path, numbers: list[tuple[int, str]], is_wary: bool) -> None:
    """1,024 may be a thousand or a decimal. Only another number, such as 3,5, can tell. Likewise 1.024 beside 512."""
    commas = [(line, text) for line, text in numbers if "," in text and not re.search(r",.*\.", text)]
    dots = [(line, text) for line, text in numbers if "." in text and not re.search(r"\..*,", text)]
    has_others = is_wary and any(re.fullmatch(r"-?\d{3}(,\d+)?|.*\..*,.*", text) for _, text in numbers)
    for mark, found in (("comma", commas), ("dot", dots if has_others else [])):
        if found and all(re.fullmatch(r"-?[1-9]\d?[.,]\d{3}", text) for _, text in found):
            line, text = found[0]
            fix = f"drop the {mark}, or add a 0 if it is a decimal"
            raise InputError(f"{path}, line {line}, has {text}, which may be thousands or a decimal; {fix}.")


def number(text: str, column: str, where: str) -> float:
    plain = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    if grouped := re.fullmatch(r"(-?\d{1,3})(?:,(\d{3}\.\d+)|\.(\d{3},\d+))", plain):  # 1,024.5 or 1.024,5
        plain = grouped[1] + (grouped[2] or grouped[3])
    try:
        value = float(plain.replace(",", ".").removesuffix("%"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        fix = "write a number, or leave x and y blank for an empty image"
        raise InputError(f"{where} has {text!r} for {column}; {fix}.")
    return value
