"""Finds a data set's folders, splits and images, in an order that is the same on any system."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from raytrain_jobs.config.job import is_passed_over
from raytrain_jobs.data.paths import access_of
from raytrain_jobs.data.validation import assume, fault
from raytrain_jobs.errors import InputError

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".mts", ".ts")
_OF_SYSTEMS = ("__macosx", "@eadir")
SPLIT_SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_OF_WORD = {word: split for split, words in SPLIT_SPELLINGS.items() for word in words}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files and thumbnail folders."""
    return [folder / name for name, _ in _names(folder)]


def _names(folder: Path) -> list[tuple[str, bool]]:
    """Each with whether it is a folder. Paths and stat calls would take most of the time in a large folder."""
    if not folder.is_dir():
        return []
    if "://" in str(folder):
        found = [(path.name, path.is_dir()) for path in folder.iterdir()]
    else:
        with os.scandir(folder) as inside:
            found = [(one.name, (folder / one.name if one.is_symlink() else one).is_dir()) for one in inside]
    listed = []
    for name, is_folder in sorted(found):
        if not is_passed_over(name) or name in access_of(folder).also_read:
            listed.append((name, is_folder))
        elif is_folder and _may_hold_data(folder / name):
            assume(f"Folders named {name} are passed over; to read them, set data.also_read=[{name!r}].")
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


def files_below(folder: Path, depth: int = 30, suffixes: Collection[str] | None = None) -> Iterator[Path]:
    """All, or those with one of the lower-case `suffixes`."""
    for name, is_folder in _names(folder):
        if not is_folder:
            if suffixes is None or name[name.rfind(".") :].lower() in suffixes:
                yield folder / name
        elif depth and not _leads_back(path := folder / name):
            yield from files_below(path, depth - 1, suffixes)


def _leads_back(path: Path) -> bool:
    return "://" not in str(path) and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name, is_folder in _names(folder) if is_folder]


def child(folder: Path | None, *names: str) -> Path | None:
    """The first of `names` that the folder has, in any case."""
    if folder is None:
        return None
    present = {name.lower(): name for name, _ in _names(folder)}
    return next((folder / present[name.lower()] for name in names if name.lower() in present), None)


def name_below(path: Path, root: Path) -> str:
    """As `relative_to(root).as_posix()`, and several times as quick."""
    return "/".join(path.parts[len(root.parts) :])


def shared_depth(*paths: Path) -> int:
    """How many of their first parts are the same."""
    levels = zip(*(path.parts for path in paths), strict=False)
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))


def split_folders(folder: Path | None) -> dict[str, Path]:
    found = {split: child(folder, *words) for split, words in SPLIT_SPELLINGS.items()}
    return {split: path for split, path in found.items() if path and path.is_dir()}


def split_in_path(path: Path, root: Path) -> str:
    """The last split that a path names, as instances_val2017.json does; by default train."""
    return split_named(name_below(path, root)) or "train"


def split_named(text: str) -> str | None:
    words = re.findall(r"[a-z]+", text.lower())
    return next((SPLIT_OF_WORD[word] for word in reversed(words) if word in SPLIT_OF_WORD), None)


def label_files(root: Path, chosen: list[str] | None, suffix: str | tuple[str, ...], depth: int = 2) -> list[Path]:
    """The files of one kind near the top of a data set, or those that `data.labels` names by path or glob."""
    suffixes = (suffix,) if isinstance(suffix, str) else suffix
    if not chosen:
        return list(files_below(root, depth, suffixes))
    named = ([root / name] if (root / name).is_file() else matching(root, [name], "data.labels") for name in chosen)
    return list(dict.fromkeys(path for paths in named for path in paths if path.name.lower().endswith(suffixes)))


def matching(root: Path, globs: Sequence[str], key: str) -> list[Path]:
    """The files that a key's paths and globs name. A folder stands for all below it, and case does not matter."""
    files = {name_below(path, root): path for path in files_below(root)}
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
    return list(files_below(folder, suffixes=IMAGE_SUFFIXES))


def stem_below(path: Path, folder: Path) -> str:
    """macOS and Windows spell an accent in different ways."""
    return unicodedata.normalize("NFC", "/".join([*path.parts[len(folder.parts) : -1], path.stem]))


def by_stem(paths: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Names files by their path below `folder`, without the extension."""
    named: dict[str, Path] = {}
    for path in paths:
        if (first := named.setdefault(stem_below(path, folder), path)) is not path:
            fault(path, f"{first} and {path.name} differ only in their extension; rename or remove one.", first)
    return named


def images_by_stem(folder: Path) -> dict[str, Path]:
    return by_stem(find_images(folder), folder)


class ImageFinder:
    """Label files give paths from another machine. It finds an image by the end of one, with or without extension."""

    def __init__(self, root: Path, globs: Sequence[str] | None = None) -> None:
        """`globs` are those of `data.images`."""
        self._root, self._all = root, find_images(root)
        self.images = self._all
        if globs:
            fitting = set(matching(root, globs, "data.images"))
            if not (chosen := [image for image in self._all if image in fitting]):
                raise InputError(f"data.images is {globs}, which fits no image in {root}; correct it.")
            self.images = chosen
        self.named: set[Path] = set()
        """The images that have been found."""
        self._splits: dict[Path, str] = {}
        self._by_split: dict[tuple[str, str], set[Path]] = {}
        self._folders: dict[Path, tuple[str, ...]] = {}

    @cached_property
    def _by_ending(self) -> dict[str, set[Path]]:
        return by_ending(self.images, self._root)

    @cached_property
    def _left_out(self) -> dict[str, set[Path]]:
        return by_ending(set(self._all) - set(self.images), self._root)

    @cached_property
    def _by_plain_stem(self) -> dict[str, str]:
        return {_plain(image.stem): endings(image.stem)[0] for image in self.images}

    def locate(self, name: str, split: str, where: str, file: Path) -> Path | None:
        """None for an image that `data.images` leaves out, and for one that is missing, which is a fault of `file`."""
        for ending in endings(name) if self.images is not self._all else ():
            if ending in self._by_ending:
                break
            if ending in self._left_out:
                assume("The labels of the images that data.images leaves out are not used.")
                return None
        try:
            return self.find(name, split, where, file.parent)
        except InputError as error:
            problem = str(error)
        fault(file, problem, sample=name or None)
        return None

    def find(self, name: str, split: str, where: str, near: Path | None = None) -> Path:
        """Of several images of one name, it takes that of the split, and then that in `near` or in images/."""
        if not (parts := _parts(name)):
            raise InputError(f"{where} names no image; fill that in, or remove the row.")
        ending = next((one for one in endings(name) if one in self._by_ending), None) or self._renamed(name)
        matches = self._by_ending.get(ending, set())
        if len(matches) > 1:
            matches = {self._root / name} & matches or self._in_split(ending, split) or matches
        if len(matches) > 1 and near:
            places = (folder / ending for folder in (near, near / "images", self._root / "images"))
            fitting = (self._by_ending.get(endings(name_below(place, self._root))[0], set()) for place in places)
            matches = next((found for found in fitting if len(found) == 1 and found <= matches), matches)
        if len(matches) > 1:
            two = " and ".join(sorted(name_below(match, self._root) for match in matches)[:2])
            problem = f"fits several files, such as {two}; give more of its path, or choose in data.images"
            raise InputError(f"{where} names the image {name!r}, which {problem}.")
        if not matches:
            raise InputError(f"{where} names the image {name!r}, which is not in {self._root}; correct it.")
        image, folders = next(iter(matches)), parts[:-1]
        first = self._folders.setdefault(image, folders) if folders else ()
        if any(a != b for a, b in zip(reversed(first), reversed(folders), strict=False)):
            problem = f"but the only such image is also listed in {'/'.join(first)}"
            raise InputError(f"{where} names {name!r}, {problem}; add the missing one.")
        if self._splits.setdefault(image, split) != split and self._lies_in_another_split(image, split):
            raise InputError(f"{where} names {name!r} for {split}, but the only such image is {image}; add its own.")
        self.named.add(image)
        return image

    def _renamed(self, name: str) -> str:
        """Images get converted after labelling. Label Studio puts a prefix before an upload, and drops odd letters."""
        *folders, last = _parts(unquote(re.sub(r"^.*\?d=|\?.*", "", name))) or ("",)
        stem = last.rpartition(".")[0] or last
        for one in (stem, bare := _UPLOAD_PREFIX.sub("", stem), self._by_plain_stem.get(_plain(bare), "")):
            if one in self._by_ending:
                assume("Some images are found under another extension than the labels give, or without its prefix.")
                return next(ending for ending in endings("/".join([*folders, one])) if ending in self._by_ending)
        return ""

    def _lies_in_another_split(self, image: Path, split: str) -> bool:
        names_split = SPLIT_OF_WORD.keys() & _parts(name_below(image.parent, self._root))
        return bool(names_split) and split_in_path(image.parent, self._root) != split

    def _in_split(self, ending: str, split: str) -> set[Path]:
        if (ending, split) not in self._by_split:
            paths = self._by_ending[ending]
            self._by_split[ending, split] = {path for path in paths if split_in_path(path.parent, self._root) == split}
        return self._by_split[ending, split]


def by_ending(images: Iterable[Path], root: Path) -> dict[str, set[Path]]:
    """Under each of `endings`, with and without the extension."""
    index: dict[str, set[Path]] = defaultdict(set)
    for image in images:
        for ending in endings(name_below(image, root)):
            index[ending].add(image)
            index[ending.rpartition(".")[0]].add(image)
    return dict(index)


def endings(path: str) -> list[str]:
    """The whole path, then without its first folder, and so on, all in one spelling."""
    parts = _parts(path)
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _parts(path: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFKC", path).replace("\\", "/").lower()
    return ("/",) * text.startswith("/") + tuple(part for part in text.split("/") if part not in ("", "."))


def _plain(stem: str) -> str:
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFKC", stem).lower().replace(" ", "_"))
