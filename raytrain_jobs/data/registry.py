"""The one registry of data formats: this package's, and those that others add by entry point."""

import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from raytrain_jobs.config.job import DataSection, Job
from raytrain_jobs.data.inventory import contents_of
from raytrain_jobs.data.listing import IMAGE_SUFFIXES, SPLIT_SPELLINGS, subfolders
from raytrain_jobs.data.shapes import ShapeLabels
from raytrain_jobs.data.validation import warn
from raytrain_jobs.errors import InputError, explained, name_some

ENTRY_POINTS = "raytrain_jobs.formats"
Reader = TypeVar("Reader", bound=Callable[..., object])
Entry = Mapping[str, Any]
L = TypeVar("L")
R = TypeVar("R")
_MOST_WRAPPERS = 3
LATER = 1000
"""Each multiple of this in `order` is a round of its own, so that a new format never takes a folder from an older."""


class UnknownLayout(InputError):
    """No format fits a folder."""


@dataclass(frozen=True)
class DataFormat:
    """A reader, with what `data_format` was told about it."""

    name: str
    read: Callable[..., object]
    looks_like: str = ""
    keys: Sequence[str] = ()
    order: int = 100

    def refuse_unused(self, config: DataSection, optional: Iterable[str]) -> None:
        """Of the `optional` keys of `data`, only those that this format reads may be set."""
        for key in (key for key in optional if key not in self.keys):
            if (value := getattr(config, key)) != type(config).model_fields[key].get_default(call_default_factory=True):
                raise InputError(f"data.{key} is {value}, but has no effect on {self.name} data; remove it.")


_formats: dict[tuple[str, str], DataFormat] = {}


def data_format(
    name: str, *, tasks: Sequence[str], looks_like: str, keys: Sequence[str] = (), order: int = 100
) -> Callable[[Reader], Reader]:
    """Registers a function of the data's folder and the job's `data` section as the reader of a format.

    It returns None for a folder of another format, and else what a `data.factory` returns.

    Args:
        name: The value of `data.format`.
        tasks: The tasks that it can be used for.
        looks_like: What it looks for, for the message when no format fits.
        keys: The keys of `data` that it reads and other formats do not, such as `labels`.
        order: Formats are tried from the lowest. Some built-in ones come before 100, and others from `LATER` on.
    """

    def register(read: Reader) -> Reader:
        for task in tasks:
            known = _formats.setdefault((task, name), DataFormat(name, read, looks_like, keys, order))
            if known.read.__module__ != read.__module__:
                raise InputError(f"{read.__module__} and {known.read.__module__} both add {name} data; rename one.")
        return read

    return register


def formats_of(task: str) -> dict[str, DataFormat]:
    """By name, in the order in which they are tried."""
    _import_readers(task)
    found = (format for (of, _), format in _formats.items() if of == task)
    return {format.name: format for format in sorted(found, key=lambda format: (format.order, format.name))}


@cache
def _import_readers(task: str) -> None:
    for package in ("data.formats", f"tasks.{task}.formats"):
        for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / package.replace(".", "/"))]):
            import_module(f"raytrain_jobs.{package}.{module.name}")
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # importing runs another package's code
            warn(f"Left out, as their entry points cannot be imported ({error!r}), are the formats of", [entry.value])


def check_format(task: str, config: DataSection) -> None:
    """Not part of the schema, so that weights load without the package that read their data."""
    if (known := formats_of(task)) and (name := getattr(config, "format", "auto")) not in ("auto", *known):
        raise InputError(f"data.format is {name!r}, but must be auto or one of {', '.join(known)}.")


def read_data(
    task: str, job: Job, root: Path, own_type: type[L], to_record: Callable[[str, Path, Entry], R]
) -> tuple[DataFormat, L | ShapeLabels | dict[str, list[R]]]:
    """Reads with `data.factory`, or the first format that fits.

    Shapes, and the task's `own_type` of layout, are returned as they are. Any other result is lists of dicts by split.
    `to_record` makes a record of each, from its name, the folder that paths start from, and the dict.
    """
    check_format(task, job.data)
    if factory := getattr(job.data, "factory", None):
        format, folder, found = DataFormat("auto", job.call_factory), root, job.call_factory("data.factory")
    else:
        format, folder, found = _recognise(formats_of(task), root, job.data)
    if isinstance(found, (own_type, ShapeLabels)):
        return format, found
    where = f"data.factory {factory}" if factory else f"The reader of data.format {format.name}"
    if not isinstance(found, Mapping) or not found or not found.keys() <= SPLIT_SPELLINGS.keys():
        raise InputError(f"{where} must return a dict from train, val or test to a list of dicts.")

    def record(entry: Entry) -> R:
        image = folder / entry["image"]
        name = image.relative_to(folder).as_posix() if image.is_relative_to(folder) else str(image)
        return to_record(str(entry.get("name", name)), folder, entry)

    with explained((KeyError, TypeError, ValueError), f"{where} returned a record that cannot be used", "correct it"):
        return format, {split: [record(entry) for entry in listed] for split, listed in found.items()}


def _recognise(formats: dict[str, DataFormat], root: Path, config: Any) -> tuple[DataFormat, Path, object]:
    """Archives often wrap a data set in a folder or two, which are looked into."""
    candidates = [format for format in formats.values() if config.format in ("auto", format.name)]
    for _, of_round in groupby(candidates, lambda format: format.order // LATER):
        in_turn, folder = list(of_round), root
        for _ in range(_MOST_WRAPPERS + 1):
            for format in in_turn:
                if found := format.read(folder, config):
                    return format, folder, found
            if len(inner := subfolders(folder)) != 1:
                break
            folder = inner[0]
    contents, suffixes = contents_of(root)
    # The nearest are those that look for a kind of label file that is there.
    kinds = suffixes - {suffix.lstrip(".") for suffix in IMAGE_SUFFIXES}
    nearest = [one.name for one in candidates if kinds & set(re.findall("[a-z]+", one.looks_like.lower()))]
    hint = f" By its files, the nearest layout is {' or '.join(nearest)}." if nearest else ""
    if len(parts := subfolders(root)) > 1:
        names = name_some([path.name for path in parts])
        hint += f" If one of its folders ({names}) is the data set, point data.root at that."
    shapes = "".join(f"\n  {format.name}: {format.looks_like}" for format in candidates)
    problem = f"data.root is {root}, which has no layout of data.format {config.format}. It holds {contents}."
    raise UnknownLayout(f"{problem}{hint} A data.factory reads any other. Known:{shapes}")
