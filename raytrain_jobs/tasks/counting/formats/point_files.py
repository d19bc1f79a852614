"""A file of points for each image, as text, CSV, JSON, a NumPy array or a MATLAB file."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy.io

from raytrain_jobs.config.text_files import read_bytes, read_json, read_text
from raytrain_jobs.data.arrays import load_array
from raytrain_jobs.data.label_files import some_of, splits_of
from raytrain_jobs.data.listing import ImageFinder, label_files, name_below
from raytrain_jobs.data.pairing import pair_by_name
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.scan import read_each
from raytrain_jobs.data.shapes import as_points
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.coordinates import KEYS, Marks, points_from_marks
from raytrain_jobs.tasks.counting.points import PointLayout
from raytrain_jobs.tasks.counting.tables import Table, find_table

_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".mat", ".npy")
_LEAST_ROWS = 20


@data_format(
    "point_files",
    tasks=["counting"],
    looks_like="a .txt, .csv, .json, .mat or .npy file of x and y for each image",
    keys=KEYS,
    order=LATER + 600,
)
def read_point_files(root: Path, config: CountDataConfig) -> PointLayout | None:
    if not (paths := label_files(root, config.labels, _SUFFIXES, depth=30)):
        return None
    if not config.labels and len({path.parent.parent.parent for path in paths if path.name.startswith("GT_IMG_")}) > 1:
        return None  # ShanghaiTech's parts are two data sets
    images = ImageFinder(root, config.images).images
    kinds = {suffix: [path for path in paths if path.suffix.lower() == suffix] for suffix in _SUFFIXES}
    paired = {suffix: pair_by_name(images, of_kind, root) for suffix, of_kind in kinds.items() if of_kind}
    if not (
        usable := [suffix for suffix, pairs in paired.items() if any(map(_has_points, some_of([*pairs.values()])))]
    ):
        return None
    files = paired[suffix := max(usable, key=lambda suffix: len(paired[suffix]))]
    if others := [other for other in usable if other != suffix]:
        assume(f"The points are those of the {suffix} files, and not of the {name_some(others)}; data.labels chooses.")
    used = set(files.values())
    folders = {path.parent for path in used}
    warn(
        "Left out, for want of a file of points (an empty image needs an empty one)",
        [i for i in images if i not in files],
    )
    orphans = [path for path in kinds[suffix] if path not in used and path.parent in folders and not config.images]
    splits, lists = splits_of(files, root)
    warn("Left out, for want of an image", [path for path in orphans if path not in lists])
    image, file = next(iter(files.items()))
    pair = f"as {name_below(file, root)} for {name_below(image, root)}"
    assume(f"Each image has a file of points, {pair}. Where no header says otherwise, a row begins with x and y.")

    def read(entry: tuple[Path, str]) -> Marks:
        return _read(Marks(entry[1], entry[0], files[entry[0]]))

    marks = [one for one in read_each("Reading labels", splits, read, lambda entry: files[entry[0]]) if one]
    _settle_columns([one for one in marks if one.unnamed_columns > 2], config)
    return points_from_marks(marks, root, config, lists)


def _settle_columns(marks: list[Marks], config: CountDataConfig) -> None:
    """Without a header, the numbers of the whole set tell what the columns are."""
    rows = [(place, *row) for one in marks for place, row in enumerate(one.rows)]
    is_counter = len({x - place for place, x, *_ in rows}) == 1 and any(place > 1 for place, *_ in rows)
    if is_counter or (len(rows) >= _LEAST_ROWS and len({x for _, x, *_ in rows}) <= _LEAST_ROWS / 4):
        problem = f"The first column of {marks[0].file} and its like is a class or a row's number, and not x"
        raise InputError(f"{problem}; give each file a header, such as `class x y`.")
    odd = [one.file for one in marks for x, y, right, bottom in one.rows if not (right > x and bottom > y)]
    if not rows or config.box_origin != "auto" or len(odd) > len(rows) / 10:
        return
    assume("The first four numbers are two corners of a box, whose centre counts; else set data.box_origin.")
    warn("Boxes without a width or a height count at their centre too", list(dict.fromkeys(odd)))
    for one in marks:
        one.rows = [((x + right) / 2, (y + bottom) / 2, 0, 0) for x, y, right, bottom in one.rows]


def _has_points(path: Path) -> bool:
    with suppress(InputError):
        return bool(_read(Marks("train", path, path)).rows)
    return False


def _read(marks: Marks) -> Marks:
    if (path := marks.file).suffix.lower() in (".json", ".mat", ".npy"):
        points = stored_points(path)
        marks.rows, marks.categories = [(x, y, 0, 0) for x, y in points], ["point"] * len(points)
        return marks
    table = find_table(path, needs_image=False) or _without_header(path)
    rows = table.rows(is_wary=True)
    if len({row.get("image") for _, row in rows}) > 1 and any("." in row["image"] for _, row in rows):
        raise InputError(f"{path} names several images; set data.format=table.")
    marks.says_percent, marks.unnamed_columns = table.says_percent(rows), len(table.titles) * (table.first_line == 0)
    for line, row in rows:
        marks.add(table, row, f"{path}, line {line},")
    return marks


def _without_header(path: Path) -> Table:
    text = read_text(path)
    delimiter = next((one for one in ";\t" if one in text), " " if re.search(r"\d +-?\d", text) else ",")
    lines = ["" if line.startswith("#") else line.strip() for line in text.split("\n")]
    width = max(2, *(len(re.split(f"{delimiter} *", line)) for line in lines))
    if width > 2 and len({len(re.split(f"{delimiter} *", line)) for line in lines if line}) > 1:
        raise InputError(f"{path} has rows of differing lengths; give each an x and a y, or add a header.")
    titles = ["x", "y", *(["width", "height", *[""] * (width - 4)] if width > 3 else [""] * (width - 2))]
    columns = {title: place for place, title in enumerate(titles) if title}
    return Table(path, [delimiter.join(titles), *lines], 0, delimiter, columns, titles, first_line=0)


def stored_points(path: Path) -> list[list[float]]:
    """Of a .json, .npy or .mat file."""
    try:
        return _only_list_of_pairs(path).tolist()
    except (InputError, ConnectionError):
        raise
    except Exception as error:  # SciPy raises whatever a damaged file happens to cause
        raise InputError(f"Cannot read the points in {path} ({error}); save them as rows of x and y.") from error


def _only_list_of_pairs(path: Path) -> np.ndarray:
    """Whatever it is called."""
    if path.suffix.lower() == ".json":
        content = read_json(path)
    else:
        file = io.BytesIO(read_bytes(path))
        content = load_array(file) if path.suffix.lower() == ".npy" else scipy.io.loadmat(file, simplify_cells=True)
    lists = list(_pairs(content, ""))
    found = {key: points for key, points in lists if points is not None}
    filled = [points for _, points in lists if points is not None and len(points)]
    if len(filled) > 1 or not found:
        raise ValueError(f"it has {len(filled)} lists of x and y, not one")
    # An empty list of something else must not stand in for points that are malformed.
    others = [key for key, points in lists if points is None]
    if not filled and others and not any(re.search("point|head|dot", key, re.IGNORECASE) for key in found):
        raise ValueError(f"the rows of {others[0]!r} are not two numbers each")
    return (filled or [*found.values()])[0]


def _pairs(content: object, key: str) -> Iterator[tuple[str, np.ndarray | None]]:
    """Each list with its key. None stands for rows of something else."""
    if isinstance(content, dict):
        for name, value in content.items():
            yield from () if name.startswith("__") else _pairs(value, name)
    elif isinstance(content, list | np.ndarray):
        try:
            rows = np.array([(one["x"], one["y"]) if isinstance(one, dict) else one for one in content], np.float64)
            is_lone = isinstance(content, np.ndarray) and not re.search("size|shape|dim", key, re.IGNORECASE)
            if rows.ndim == 2 or not len(rows) or is_lone:  # one point comes from MATLAB as two numbers
                yield key, as_points(rows)
        except (KeyError, TypeError, ValueError):
            entries = content if isinstance(content, list) else np.atleast_1d(content)
            if any(isinstance(one, list | np.ndarray) or (isinstance(one, dict) and "x" in one) for one in entries):
                yield key, None
