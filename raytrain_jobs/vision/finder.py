"""Label files name their images by paths from another machine."""

import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from raytrain_jobs.errors import InputError
from raytrain_jobs.vision.images import find_images
from raytrain_jobs.vision.layouts import split_in_path


class ImageFinder:
    """Finds an image by as much of the end of its path as a row gives, with or without the extension."""

    def __init__(self, root: Path) -> None:
        self._root, self.images = root, find_images(root)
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
        matches = next(filter(None, (self._by_ending.get(parts[start:]) for start in range(len(parts)))), set())
        if len(matches) > 1:
            exact = {path for path in matches if path == self._root / name}
            in_split = {path for path in matches if split_in_path(path.parent, self._root) == split}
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
