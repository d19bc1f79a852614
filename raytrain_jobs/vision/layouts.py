"""What the readers of all tasks share: finding a layout, its folders and its splits."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from raytrain_jobs.engine.listing import entries, files_below
from raytrain_jobs.errors import InputError, name_some

L = TypeVar("L")
SPLIT_SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_OF_WORD = {word: split for split, words in SPLIT_SPELLINGS.items() for word in words}
_MOST_WRAPPERS = 3


@dataclass(frozen=True)
class Reader(Generic[L]):
    read: Callable[[Path, Any], L | None]
    """From a folder and the job's `data` section; None if the folder has another layout."""
    shape: str
    """What it looks for, for the message when nothing is found."""


def recognise(root: Path, config: Any, readers: Mapping[str, Reader[L]]) -> tuple[str, L]:
    """The first layout that fits. Archives often wrap a data set in a folder or two, which are looked into."""
    candidates = {name: reader for name, reader in readers.items() if config.format in ("auto", name)}
    folder = root
    for _ in range(_MOST_WRAPPERS + 1):
        for name, reader in candidates.items():
            if layout := reader.read(folder, config):
                return name, layout
        if len(inner := subfolders(folder)) != 1:
            break
        folder = inner[0]
    shapes = "".join(f"\n  {name}: {reader.shape}" for name, reader in candidates.items())
    parts = name_some([path.name for path in subfolders(root)])
    hint = f" If one of its folders ({parts}) is the data set, point data.root at that." if parts else ""
    raise InputError(f"data.root is {root}, which has no layout of data.format {config.format}.{hint} Known:{shapes}")


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def child(folder: Path | None, *names: str) -> Path | None:
    """The first of `names` that the folder has, in any case."""
    present = {entry.name.lower(): entry for entry in entries(folder)} if folder else {}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def split_folders(folder: Path | None) -> dict[str, Path]:
    found = {split: child(folder, *words) for split, words in SPLIT_SPELLINGS.items()}
    return {split: path for split, path in found.items() if path and path.is_dir()}


def split_in_path(path: Path, root: Path) -> str:
    """The last split that a path names, as instances_val2017.json does; by default train."""
    words = re.findall(r"[a-z]+", path.relative_to(root).as_posix().lower())
    return next((SPLIT_OF_WORD[word] for word in reversed(words) if word in SPLIT_OF_WORD), "train")


def label_files(root: Path, chosen: list[str] | None, suffix: str, depth: int = 2) -> list[Path]:
    """The files of one kind near the top of a data set, or those that `data.labels` names."""
    if not chosen:
        return [path for path in files_below(root, depth) if path.suffix.lower() == suffix]
    for name in chosen:
        if not (root / name).is_file():
            raise InputError(f"data.labels has {name!r}, which is not in {root}; give its path from there.")
    return [root / name for name in chosen if name.lower().endswith(suffix)]


def refuse_unused_keys(config: Any, keys: tuple[str, ...], format: str) -> None:
    for key in keys:
        if (value := getattr(config, key)) != type(config).model_fields[key].get_default(call_default_factory=True):
            raise InputError(f"data.{key} is {value}, but has no effect on {format} data; remove it.")


def own_records(job: Any, root: Path, build: Callable[[str, Path, Mapping[str, Any]], L]) -> dict[str, list[L]]:
    """What `data.factory` returns, checked. `build` makes a record of a name, an image and the user's dict."""
    splits, where = job.call_factory("data.factory"), f"data.factory {job.data.factory}"
    if not isinstance(splits, Mapping) or not splits or not splits.keys() <= SPLIT_SPELLINGS.keys():
        raise InputError(f"{where} must return a dict from train, val or test to a list of dicts.")

    def record(entry: Mapping[str, Any]) -> L:
        image = root / entry["image"]
        name = image.relative_to(root).as_posix() if image.is_relative_to(root) else str(image)
        return build(str(entry.get("name", name)), image, entry)

    try:
        return {split: [record(entry) for entry in listed] for split, listed in splits.items()}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{where} returned a record that cannot be used ({error!r}); correct it.") from error
