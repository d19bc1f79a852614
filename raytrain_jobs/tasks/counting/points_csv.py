"""A CSV with a row a head, as labelling tools and spreadsheets save it."""

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from raytrain_jobs.config.text import read_text
from raytrain_jobs.errors import InputError
from raytrain_jobs.vision.splits import SPLIT_SPELLINGS

_COLUMNS = {
    "image": ("image", "imagename", "imagepath", "img", "file", "filename", "path"),
    "x": ("x",),
    "y": ("y",),
    "split": ("split",),
}
_SPLITS = {spelling: split for split, spellings in SPLIT_SPELLINGS.items() for spelling in spellings}
_BLANK = {"", "na", "n/a", "nan", "null", "none", "-"}
_MOST_TITLE_LINES = 20


def read_points_csv(path: Path, images: list[Path], split: str) -> dict[tuple[str, Path], list[tuple[float, float]]]:
    """Points by split and image. `split` is for rows that name none."""
    finder = _ImageFinder(images, path.parent)
    points: dict[tuple[str, Path], list[tuple[float, float]]] = defaultdict(list)
    rows = list(_rows(path))
    if not rows:
        raise InputError(f"{path} has a header and no rows; export it again.")
    _refuse_ambiguous_commas(path, rows)
    for line, row in rows:
        where = f"{path}, line {line},"
        row_split = _SPLITS.get(row.get("split", "").lower() or split)
        if row_split is None:
            raise InputError(f"{where} has the split {row['split']!r}; use train, val or test.")
        of_image = points[row_split, finder.find(row["image"], row_split, where)]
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
                raise InputError(
                    f"{path}, line {line}, has more cells than the header; quote those that hold {delimiter!r}."
                )
            if any(cells) and _header_columns(cells) != columns:  # files pasted together repeat their header
                yield line, {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}
    except csv.Error as error:
        raise InputError(
            f"{path}, line {header_line + reader.line_num}, is not CSV ({error}); check its quotes."
        ) from error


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
    with_commas = [(line, row[axis]) for line, row in rows for axis in "xy" if "," in row[axis]]
    if with_commas and all(re.fullmatch(r"-?[1-9]\d?,\d{3}", text) for _, text in with_commas):
        line, text = with_commas[0]
        raise InputError(
            f"{path}, line {line}, has {text}, which may be thousands or a decimal; save it without the comma."
        )


def _number(text: str, column: str, where: str) -> float:
    plain = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", unicodedata.normalize("NFKC", text).replace("\u2212", "-"))
    if grouped := re.fullmatch(r"(-?\d{1,3})(?:,(\d{3}\.\d+)|\.(\d{3},\d+))", plain):  # 1,024.5 or 1.024,5
        plain = grouped[1] + (grouped[2] or grouped[3])
    try:
        value = float(plain.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"{where} has {text!r} for {column}; write a number, or leave x and y blank for an empty image."
        )
    return value


class _ImageFinder:
    """Finds an image by as much of the end of its path as a row gives, with or without the extension."""

    def __init__(self, images: list[Path], root: Path) -> None:
        self._root = root
        self._folders: dict[Path, tuple[str, ...]] = {}
        self._by_ending: dict[tuple[str, ...], set[Path]] = defaultdict(set)
        for image in images:
            relative = image.relative_to(root)
            for parts in (_parts(relative.as_posix()), _parts(relative.with_suffix("").as_posix())):
                for start in range(len(parts)):
                    self._by_ending[parts[start:]].add(image)

    def find(self, name: str, split: str, where: str) -> Path:
        if not (parts := _parts(name)):
            raise InputError(f"{where} names no image; fill that in, or remove the row.")
        matches = next(filter(None, (self._by_ending.get(parts[start:]) for start in range(len(parts)))), set())
        if len(matches) > 1:
            exact = {path for path in matches if path == self._root / name}
            in_split = {path for path in matches if {*path.relative_to(self._root).parts} & {*SPLIT_SPELLINGS[split]}}
            matches = exact or in_split or matches
        if len(matches) != 1:
            problem = (
                "several images match; give more of its path" if matches else f"is not in {self._root}; correct it"
            )
            raise InputError(f"{where} names the image {name!r}, which {problem}.")
        image, folders = next(iter(matches)), parts[:-1]
        first = self._folders.setdefault(image, folders) if folders else ()
        if any(a != b for a, b in zip(reversed(first), reversed(folders), strict=False)):
            raise InputError(
                f"{where} names {name!r}, but the only such image is also listed in "
                f"{'/'.join(first)}; add the missing one."
            )
        return image


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFKC", path).replace("\\", "/").lower()).parts
