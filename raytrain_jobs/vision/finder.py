"""Label files name their images by paths from another machine."""

import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from raytrain_jobs.errors import InputError
from raytrain_jobs.vision.images import find_images
from raytrain_jobs.vision.layouts import SPLIT_OF_WORD, split_in_path


class ImageFinder:
    """Finds an image by as much of the end of its path as a row gives, with or without the extension."""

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
            raise InputError(
                f"{where} names {name!r}, but the only such image is also listed in "
                f"{'/'.join(first)}; add the missing one."
            )
        if (
            self._splits.setdefault(image, split) != split
            and split_in_path(image.parent, self._root) != split
            and SPLIT_OF_WORD.keys() & _parts(image.parent.relative_to(self._root).as_posix())
        ):
            raise InputError(
                f"{where} names {name!r} for {split}, but the only such image is {image}; add the missing one."
            )
        return image

    def _in_split(self, ending: tuple[str, ...], split: str) -> set[Path]:
        if (ending, split) not in self._by_split:
            self._by_split[ending, split] = {
                path for path in self._by_ending[ending] if split_in_path(path.parent, self._root) == split
            }
        return self._by_split[ending, split]


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFKC", path).replace("\\", "/").lower()).parts
