"""For `init` and `check`: what each file of a data set was used as, and what was passed over."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import ClassVar

from raytrain_jobs.data.listing import files_below
from raytrain_jobs.data.validation import assume
from raytrain_jobs.errors import name_some

_MOST_FOLDERS, _MOST_PLACES, _MOST_NAMED = 6, 12, 3


class NamesItsFiles(ABC):
    """For a `TaskData` that can say which files it reads."""

    choosing_keys: ClassVar[str] = "data.format"
    """Those that would take other files."""

    @abstractmethod
    def files_used(self) -> Mapping[str, Iterable[Path]]:
        """By what they are used as, such as "train images"."""


def account_for(root: Path, used: Mapping[str, Iterable[Path]], keys: str) -> None:
    start = os.path.normpath(str(root)).rstrip("/") + "/"

    def below(paths: Iterable[Path]) -> set[str]:
        names = (os.path.normpath(str(path)) for path in paths)
        return {name.removeprefix(start) for name in names if name.startswith(start)}

    rest = below(files_below(root))
    for role, paths in used.items():
        if names := below(paths):
            assume(f"Used as {role}: {_places(names)}.")
            rest -= names
    if rest:
        may_matter = len(rest) > _MOST_NAMED or any(name.endswith((".json", ".xml", ".csv")) for name in rest)
        assume(f"Passed over: {_places(rest)}." + f" To use others, see {keys}." * may_matter)


def contents_of(root: Path) -> tuple[str, set[str]]:
    """In words, and its extensions."""
    names = {path.relative_to(root).as_posix() for path in files_below(root)}
    return _places(names) or "no files", {PurePosixPath(name).suffix.lower().lstrip(".") for name in names}


def _places(names: set[str]) -> str:
    """A few files by name, and many by their folder."""
    by_folder = defaultdict(list)
    for name in sorted(names):
        by_folder[name.rpartition("/")[0]].append(name)
    patterns, places = _patterns(list(by_folder)), defaultdict[str, list[str]](list)
    for folder, files in by_folder.items():
        places[patterns[folder]] += files
    described: list[str] = []
    for pattern, files in sorted(places.items(), key=lambda item: -len(item[1])):
        suffixes = name_some(sorted({PurePosixPath(file).suffix.lower() or "plain" for file in files}))
        folder = f"{pattern}/" if pattern else "the top folder"
        described += files if len(files) <= _MOST_NAMED else [f"{len(files):,} {suffixes} files in {folder}"]
    return name_some(described, _MOST_PLACES)


def _patterns(folders: list[str]) -> dict[str, str]:
    """Where there is a folder for each tile or patient, its name becomes a star."""
    parts = {folder: folder.split("/") for folder in folders}
    spellings = Counter(level for level, _ in {pair for of in parts.values() for pair in enumerate(of)})
    return {
        folder: "/".join("*" if part and spellings[level] > _MOST_FOLDERS else part for level, part in enumerate(of))
        for folder, of in parts.items()
    }
