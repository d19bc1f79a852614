"""A CSV with a row a head, for all images or for each split."""

from pathlib import Path
from typing import NoReturn

from raytrain_jobs.data.label_files import starts_with
from raytrain_jobs.data.listing import SPLIT_OF_WORD, ImageFinder, label_files, name_below, split_in_path, split_named
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.coordinates import KEYS, Marks, points_from_marks
from raytrain_jobs.tasks.counting.points import PointLayout
from raytrain_jobs.tasks.counting.tables import Table, find_table

_HEADER = rb"(?i)\A(?=.*(image|img|file|name))(?=.*\b(x|x_?min)\b)"


@data_format("csv", tasks=["counting"], looks_like="a CSV with the columns image, x and y", keys=KEYS, order=90)
def read_csv(root: Path, config: CountDataConfig) -> PointLayout | None:
    found, is_named = label_files(root, config.labels, ".csv", depth=0), config.format == "csv"
    # A table of boxes is often made from label files beside it, which come first.
    tables = {path: table for path, table in _tables(found).items() if is_named or "x" in table.place}
    if not tables:
        return _refuse(found[0]) if found and is_named else None
    picked = found if config.labels else _pick(found, root)
    if not picked or not tables.keys() >= {*picked}:
        picked = list(tables) if config.labels else _pick(list(tables), root)
    if not picked:
        names = name_some([path.name for path in tables])
        raise InputError(f"{root} has {names}; name the one with the points in data.labels, or all with '*.csv'.")
    return _read(root, config, found, tables, picked)


@data_format(
    "table",
    tasks=["counting"],
    looks_like="CSV files of points or boxes, in any folder",
    keys=KEYS,
    order=LATER + 900,
)
def read_table(root: Path, config: CountDataConfig) -> PointLayout | None:
    found = label_files(root, config.labels, (".csv", ".tsv", ".txt") if config.labels else (".csv", ".tsv"), depth=3)
    if tables := _tables(found):
        return _read(root, config, found, tables, (not config.labels and _pick(list(tables), root)) or list(tables))
    # No later format is left, and this says more than that none fits.
    return _refuse(found[0]) if len(found) == 1 or (found and config.labels) else None


def _refuse(path: Path) -> NoReturn:
    fix = "add one as its first line. A box may have xmin, ymin, xmax and ymax instead"
    raise InputError(f"{path} has no header with the columns image, x and y; {fix}.")


def _tables(paths: list[Path]) -> dict[Path, Table]:
    tables: dict[Path, Table] = {}
    for path in paths:
        try:
            tables |= {path: table} if (table := find_table(path)) else {}
        except InputError:  # a stray file need not be text, or small
            if starts_with(path, _HEADER):
                raise
    return tables


def _pick(paths: list[Path], root: Path) -> list[Path]:
    """One for each split, or points.csv, or the only one."""
    named = [path for path in paths if split_named(name_below(path, root))]
    if named and len({split_in_path(path, root) for path in named}) == len(named):
        return named
    usual = [path for path in paths if path.stem.lower() == "points"] or paths
    return usual if len(usual) == 1 else []


def _read(
    root: Path, config: CountDataConfig, found: list[Path], tables: dict[Path, Table], picked: list[Path]
) -> PointLayout:
    if others := [name_below(path, root) for path in tables if path not in picked]:
        read = name_some([name_below(path, root) for path in picked])
        assume(f"The points are those of {read}, and not of {name_some(others)}; data.labels chooses.")
    warn("Not read, for want of the columns image, x and y", [path for path in found if path not in tables])
    finder, first = ImageFinder(root, config.images), dict[tuple[str, Path], Marks]()
    marks = [one for path in picked for one in _marks(tables[path], finder, split_in_path(path, root), config)]
    for one in marks:
        if (other := first.setdefault((one.split, one.image), one)) is not one and config.reading > 1:
            problem = f"{one.image} is labelled twice, in {other.file} and {one.file}"
            fault(one.image, f"{problem}; keep its rows in one, or pick one in data.labels.", sample=one.image)
    unlisted = [image for image in finder.images if image not in finder.named]
    warn("Left out, as no row names them (an empty image needs a row with blank x and y)", unlisted)
    return points_from_marks(marks, root, config, picked)


def _marks(table: Table, finder: ImageFinder, split: str, config: CountDataConfig) -> list[Marks]:
    """`split` is for rows that name none. An image with a faulty row is left out."""
    if not (rows := table.rows(is_wary=config.reading > 1)):
        raise InputError(f"{table.path} has a header and no rows; export it again.")
    path, says_percent, faulty = table.path, table.says_percent(rows), set()
    images: dict[tuple[str, str], Path | None] = {}
    marks: dict[tuple[str, Path], Marks] = {}
    for line, row in rows:
        where = f"{path}, line {line},"
        if (row_split := SPLIT_OF_WORD.get(row.get("split", "").lower() or split)) is None:
            fault(path, f"{where} has the split {row['split']!r}; use train, val or test.")
            continue
        if (row["image"], row_split) not in images:  # a missing image is one fault, however many heads it has
            images[row["image"], row_split] = finder.locate(row["image"], row_split, where, path)
        if image := images[row["image"], row_split]:
            if (row_split, image) not in marks:
                marks[row_split, image] = Marks(row_split, image, path, says_percent=says_percent)
            try:
                marks[row_split, image].add(table, row, where)
            except InputError as error:
                faulty.add(image)
                fault(path, str(error), sample=image)
    return [one for one in marks.values() if one.image not in faulty]
