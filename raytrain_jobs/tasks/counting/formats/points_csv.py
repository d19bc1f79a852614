"""A CSV with a row a head, as labelling tools and spreadsheets save it."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.data.listing import SPLIT_OF_WORD, ImageFinder, label_files, split_in_path
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.shapes import as_points
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.validation import checking, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.points import PointRecord

_IMAGE_TITLES = ("image", "imagename", "imagepath", "img", "file", "filename", "path")
_COLUMNS = {"image": _IMAGE_TITLES, "x": ("x",), "y": ("y",), "split": ("split",)}
_BLANK = {"", "na", "n/a", "nan", "null", "none", "-"}
_MOST_TITLE_LINES = 20


@data_format("csv", tasks=["counting"], looks_like="a CSV with the columns image, x and y", keys=["labels"], order=90)
def read_csv(root: Path, config: CountDataConfig) -> Layout[PointRecord] | None:
    found = label_files(root, config.labels, ".csv", depth=0)
    named = [path for path in found if SPLIT_OF_WORD.keys() & re.findall("[a-z]+", path.stem.lower())]
    named = named if len({split_in_path(path, root) for path in named}) == len(named) else []
    tables = found if config.labels else named or [path for path in found if path.stem.lower() == "points"] or found
    if len(tables) > 1 and not (named or config.labels):
        names = name_some([path.name for path in found])
        raise InputError(f"{root} has {names}; name the one with the points in data.labels.")
    if not tables:
        return None
    finder, splits = ImageFinder(root), dict[str, list[PointRecord]]()
    for path in tables:
        for (split, image), points in _read_points(path, finder, split_in_path(path, root)).items():
            record = PointRecord(image.relative_to(root).as_posix(), image, as_points(points))
            splits.setdefault(split, []).append(record)
    listed = {record.image for records in splits.values() for record in records}
    unlisted = [image for image in finder.images if image not in listed]
    warn("Left out, as no row names them (an empty image needs a row with blank x and y)", unlisted)
    return Layout({split: sorted(records, key=lambda record: record.name) for split, records in splits.items()})


def _read_points(path: Path, finder: ImageFinder, split: str) -> dict[tuple[str, Path], list[tuple[float, float]]]:
    """Points by split and image. `split` is for rows that name none."""
    points: dict[tuple[str, Path], list[tuple[float, float]]] = defaultdict(list)
    rows = list(_rows(path))
    if not rows:
        raise InputError(f"{path} has a header and no rows; export it again.")
    _refuse_ambiguous_commas(path, rows)
    images: dict[tuple[str, str], Path | None] = {}
    for line, row in rows:
        where = f"{path}, line {line},"
        with checking(path):
            row_split = SPLIT_OF_WORD.get(row.get("split", "").lower() or split)
            if row_split is None:
                raise InputError(f"{where} has the split {row['split']!r}; use train, val or test.")
            if (row["image"], row_split) not in images:
                images[row["image"], row_split] = None  # a missing image is one fault, however many heads it has
                images[row["image"], row_split] = finder.find(row["image"], row_split, where)
            if image := images[row["image"], row_split]:
                of_image = points[row_split, image]
                if not {row["x"].lower(), row["y"].lower()} <= _BLANK:
                    of_image.append((_number(row["x"], "x", where), _number(row["y"], "y", where)))
    return points


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    lines = read_text(path).split("\n")
    header_line, delimiter, columns = _find_header(path, lines)
    reader = csv.reader(io.StringIO("\n".join(lines[header_line:])), delimiter=delimiter, skipinitialspace=True)
    try:
        width = len(next(reader))
        for cells in reader:
            line, cells = header_line + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[width:]):
                fix = f"quote those that hold {delimiter!r}"
                raise InputError(f"{path}, line {line}, has more cells than the header; {fix}.")
            if any(cells) and _header_columns(cells) != columns:  # files pasted together repeat their header
                yield line, {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}
    except csv.Error as error:
        line = header_line + reader.line_num
        raise InputError(f"{path}, line {line}, is not CSV ({error}); check its quotes.") from error


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, dict[str, int]]:
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in ",;\t|":
            columns = _header_columns(next(csv.reader([line[:10_000]], delimiter=delimiter), []))
            if columns.keys() >= {"image", "x", "y"}:
                return number, delimiter, columns
    raise InputError(f"{path} has no header with the columns image, x and y; add one as its first line.")


def _header_columns(cells: list[str]) -> dict[str, int]:
    titles = [re.sub(r"\(.*\)|[\W_]", "", cell.lower()) for cell in cells]
    found = {column: [titles.index(name) for name in names if name in titles] for column, names in _COLUMNS.items()}
    return {column: places[0] for column, places in found.items() if places}


def _refuse_ambiguous_commas(path: Path, rows: list[tuple[int, dict[str, str]]]) -> None:
    """1,024 may be a thousand or a decimal. Only another number, such as 3,5, can tell."""
    numbers = ((line, row[axis]) for line, row in rows for axis in "xy")
    with_commas = [(line, text) for line, text in numbers if "," in text and not re.search(r",.*\.", text)]
    if with_commas and all(re.fullmatch(r"-?[1-9]\d?,\d{3}", text) for _, text in with_commas):
        line, text = with_commas[0]
        raise InputError(f"{path}, line {line}, has {text}, which may be thousands or a decimal; drop the comma.")


def _number(text: str, column: str, where: str) -> float:
    plain = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    if grouped := re.fullmatch(r"(-?\d{1,3})(?:,(\d{3}\.\d+)|\.(\d{3},\d+))", plain):  # 1,024.5 or 1.024,5
        plain = grouped[1] + (grouped[2] or grouped[3])
    try:
        value = float(plain.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        fix = "write a number, or leave x and y blank for an empty image"
        raise InputError(f"{where} has {text!r} for {column}; {fix}.")
    return value
