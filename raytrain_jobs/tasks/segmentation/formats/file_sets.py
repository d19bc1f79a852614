"""Groups a folder's pictures into sets, and tells masks from images by their names and their looks."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import median

import numpy as np

from raytrain_jobs.data import listing
from raytrain_jobs.data.images import read_bands
from raytrain_jobs.errors import InputError

_MASK_WORDS = re.compile(r"mask|label|annot|truth|manual|(?<![a-z])(?:seg|gt|target)", re.IGNORECASE)
IMAGE_WORDS = re.compile(r"image|img|raw|photo|original|rgb|volume", re.IGNORECASE)
_MOST_SETS, _LEAST_SHARE_OF_A_SET = 24, 0.04
FILES_LOOKED_AT, _SIDE = 6, 32


@dataclass(frozen=True)
class FileSet:
    """Files that may all be images, or all masks."""

    glob: str | None
    files: list[Path]

    @cached_property
    def _pictures(self) -> list[np.ndarray]:
        pictures = []
        for file in self.files[:: max(1, len(self.files) // FILES_LOOKED_AT)][:FILES_LOOKED_AT]:
            with suppress(InputError):  # the scan names the file
                bands = read_bands(file)
                pictures.append(bands[:, :: max(1, bands.shape[1] // 256), :: max(1, bands.shape[2] // 256)])
        return pictures

    @cached_property
    def values(self) -> float:
        """How many different ones a file has."""
        return median([len(np.unique(bands)) for bands in self._pictures] or [np.inf])

    @property
    def looks_like_masks(self) -> bool:
        flat = [(bands[..., 1:] == bands[..., :-1]).mean() for bands in self._pictures if bands.shape[-1] > 1]
        return self.values <= 32 or (self.values <= 256 and median(flat or [0]) > 0.8)

    @cached_property
    def is_field_of_view(self) -> bool:
        """Such masks cover much of every image, and the same part of each."""
        areas = []
        for bands in self._pictures:
            rows, columns = (np.arange(_SIDE) * side // _SIDE for side in bands.shape[1:])
            areas.append(bands[:3, rows[:, None], columns].max(axis=0) > bands[:3].max() / 2)
        overlaps = [(one & other).sum() / max(1, (one | other).sum()) for one, other in combinations(areas, 2)]
        return len(areas) > 1 and median(overlaps) > 0.95 and median(area.mean() for area in areas) > 0.5


def file_sets(files: list[Path], root: Path) -> list[FileSet]:
    """Those that share a folder's name, a name, the start or the end of one, or an extension."""
    found: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        folders = [name for name in file.parts[len(root.parts) : -1] if name.lower() not in listing.SPLIT_OF_WORD]
        globs = [f"**/{name}/**" for name in folders] + [f"**/{file.stem}.*"]
        globs += [f"**/*{end}.*" for end in re.findall(r"[_. -]\d?[^\W\d_][^\W_]*$", file.stem)]
        globs += [f"**/{start}*" for start in re.findall(r"^[^\W\d_]+", file.stem)]
        for glob in dict.fromkeys([*globs, f"**/*{file.suffix.lower()}"]):
            found[glob].append(file)
    least = max(_LEAST_SHARE_OF_A_SET * len(files), 1 if len(files) <= FILES_LOOKED_AT else 2)
    large = [one for one in found.items() if least <= len(one[1]) < len(files)]
    distinct = {tuple(members): glob for glob, members in sorted(large, key=lambda one: "/**" not in one[0])[::-1]}
    return sorted(
        (FileSet(glob, list(of)) for of, glob in distinct.items()), key=lambda one: (-len(one.files), one.glob)
    )[:_MOST_SETS]


def named_masks(files: list[Path], root: Path) -> set[Path]:
    """By a word in the name, or else in the nearest folder that has one. A word that nearly all have says nothing."""
    paths = {file: file.parts[len(root.parts) :] for file in files}
    uses = Counter(part for parts in paths.values() for part in {*parts[:-1], *_MASK_WORDS.findall(parts[-1].lower())})

    by_name = {
        file: any(uses[word] < 0.9 * len(files) for word in _MASK_WORDS.findall(parts[-1].lower()))
        for file, parts in paths.items()
    }
    # Nor do the folders around one that holds both named masks and other files.
    kinds = Counter((file.parent, is_named) for file, is_named in by_name.items())
    mixed = {
        folder for folder, _ in kinds if 2 * kinds[folder, True] >= kinds[folder, False] >= kinds[folder, True] / 2
    }

    def lies_with_masks(parts: tuple[str, ...]) -> bool:
        worded = (one for one in parts[-2::-1] if _MASK_WORDS.search(one) or IMAGE_WORDS.search(one))
        return bool(_MASK_WORDS.search(next((one for one in worded if uses[one] < len(files)), "")))

    return {
        file for file, parts in paths.items() if by_name[file] or (file.parent not in mixed and lies_with_masks(parts))
    }


def mask_candidates(sets: list[FileSet], named: set[Path], images: set[Path]) -> list[FileSet]:
    """The likeliest first."""
    free = [one for one in sets if images.isdisjoint(one.files)]
    by_name = [one for one in free if named.issuperset(one.files)]
    if (whole := sorted(named - images, key=str)) and not any(len(one.files) == len(whole) for one in by_name):
        by_name.insert(0, FileSet(None, whole))
    by_looks = [one for one in free if named.isdisjoint(one.files) and one.looks_like_masks]
    return by_name + sorted(by_looks, key=lambda one: one.values)
