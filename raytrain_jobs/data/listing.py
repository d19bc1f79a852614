"""Finds a data set's folders, splits and images, in an order that is the same on any system."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from raytrain_jobs.config.job import is_passed_over
from raytrain_jobs.data.validation import assume, fault
from raytrain_jobs.errors import InputError

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
_OF_SYSTEMS = ("__macosx", "@eadir")
SPLIT_SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_OF_WORD = {word: split for split, words in SPLIT_SPELLINGS.items() for word in words}


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files and thumbnail folders."""
    listed = []
    for path in sorted(folder.iterdir(), key=str) if folder.is_dir() else ():
        if not is_passed_over(path.name) or path.name in getattr(folder, "also_read", ()):
            listed.append(path)
        elif _may_hold_data(path):
            assume(f"Folders named {path.name} are passed over; to read them, set data.also_read=[{path.name!r}].")
    return listed


def _may_hold_data(path: Path) -> bool:
    """Tools keep many hidden folders beside the data, so those count only if they have an image at the top."""
    if path.name.lower() in _OF_SYSTEMS:
        return False
    try:
        inside = path.iterdir() if path.is_dir() else ()
        return any(not path.name.startswith(".") or inner.suffix.lower() in IMAGE_SUFFIXES for inner in inside)
    except PermissionError:
        return False


def files_below(folder: Path, depth: int = 30) -> Iterator[Path]:
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif depth and not folder.resolve().is_relative_to(path.resolve()):  # a link may lead back up
            yield from files_below(path, depth - 1)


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


def matching(root: Path, globs: Sequence[str], key: str) -> list[Path]:
    """The files that a key's paths and globs name. A folder stands for all below it, and case does not matter."""
    files = {path.relative_to(root).as_posix(): path for path in files_below(root)}
    found: dict[Path, None] = {}
    for glob in globs:
        fits = glob_test(glob.removeprefix(f"{root}/"))
        if not (paths := [path for name, path in files.items() if fits(name)]):
            hint = f"try {f'**/{glob}'!r}" if any(map(glob_test(f"**/{glob}"), files)) else "give its path from there"
            raise InputError(f"{key} has {glob!r}, which is not in {root}; {hint}.")
        found |= dict.fromkeys(paths)
    return list(found)


def glob_test(glob: str) -> Callable[[str], bool]:
    """Whether a relative path fits. `*` and `?` stay within a name, and `**` spans folders."""
    plain = unicodedata.normalize("NFC", glob).replace("\\", "/").removeprefix("./").rstrip("/")
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = (
        wildcards.get(piece) or (piece.replace("[!", "[^") if number % 2 else re.escape(piece))
        for number, piece in enumerate(re.split(r"(\*\*/|\*\*|\*|\?|\[!?(?:0-9|[1-9]-9|a-z|A-Z|\w)+\])", plain))
    )
    pattern = re.compile(f"(?:{''.join(pieces)}|{re.escape(plain)})(?:/.*)?", re.IGNORECASE | re.DOTALL)
    return lambda name: bool(pattern.fullmatch(unicodedata.normalize("NFC", name)))


def find_images(folder: Path) -> list[Path]:
    """Every image below a folder, in an order that is the same on any system."""
    return [path for path in files_below(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


def stem_below(path: Path, folder: Path) -> str:
    """macOS and Windows spell an accent in different ways."""
    return unicodedata.normalize("NFC", "/".join([*path.parts[len(folder.parts) : -1], path.stem]))


def by_stem(paths: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Names files by their path below `folder`, without the extension."""
    named: dict[str, Path] = {}
    for path in paths:
        if (first := named.setdefault(stem_below(path, folder), path)) is not path:
            fault(path, f"{first} and {path.name} differ only in their extension; rename or remove one.")
    return named


def images_by_stem(folder: Path) -> dict[str, Path]:
    return by_stem(find_images(folder), folder)


class ImageFinder:
    """Label files give paths from another machine. It finds an image by the end of one, with or without extension."""

    def __init__(self, root: Path) -> None:
        self._root, self.images = root, find_images(root)
        self._splits: dict[Path, str] = {}
        self._by_split: dict[tuple[tuple[str, ...], str], set[Path]] = {}
        self._folders: dict[Path, tuple[str, ...]] = {}
        self._by_ending: dict[tuple[str, ...], set[Path]] = defaultdict(set)
        for image in self.images:
            relative = image.relative_to(root)
            for parts in (_parts(relative.as_posix()), _parts(relative.with_suffix("").as_posix())):
                for start in range(len(parts)):
                    self._by_ending[parts[start:]].add(image)

    def find(self, name: str, split: str, where: str) -> Path:
        if not (parts := _parts(name)):
            raise InputError(f"{where} names no image; fill that in, or remove the row.")
        ending = next((parts[start:] for start in range(len(parts)) if parts[start:] in self._by_ending), ())
        matches = self._by_ending.get(ending, set())
        if len(matches) > 1:
            matches = {self._root / name} & matches or self._in_split(ending, split) or matches
        if len(matches) != 1:
            problem = "fits several files; give more of its path" if matches else f"is not in {self._root}; correct it"
            raise InputError(f"{where} names the image {name!r}, which {problem}.")
        image, folders = next(iter(matches)), parts[:-1]
        first = self._folders.setdefault(image, folders) if folders else ()
        if any(a != b for a, b in zip(reversed(first), reversed(folders), strict=False)):
            problem = f"but the only such image is also listed in {'/'.join(first)}"
            raise InputError(f"{where} names {name!r}, {problem}; add the missing one.")
        if self._splits.setdefault(image, split) != split and self._lies_in_another_split(image, split):
            raise InputError(f"{where} names {name!r} for {split}, but the only such image is {image}; add its own.")
        return image

    def _lies_in_another_split(self, image: Path, split: str) -> bool:
        names_split = SPLIT_OF_WORD.keys() & _parts(image.parent.relative_to(self._root).as_posix())
        return bool(names_split) and split_in_path(image.parent, self._root) != split

    def _in_split(self, ending: tuple[str, ...], split: str) -> set[Path]:
        if (ending, split) not in self._by_split:
            paths = self._by_ending[ending]
            self._by_split[ending, split] = {path for path in paths if split_in_path(path.parent, self._root) == split}
        return self._by_split[ending, split]


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFKC", path).replace("\\", "/").lower()).parts
