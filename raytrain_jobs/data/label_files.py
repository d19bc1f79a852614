"""What the readers of label files share: telling files by their start, XML, and the lists that give splits."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from raytrain_jobs.config.text_files import read_text, reading_file
from raytrain_jobs.data.listing import (
    SPLIT_OF_WORD,
    SPLIT_SPELLINGS,
    by_ending,
    endings,
    files_below,
    name_below,
    shared_depth,
    split_named,
    stem_below,
)
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, name_some

_MOST_SAMPLED = 40
_BOTH = "trainval"


def starts_with(path: Path, pattern: bytes) -> bool:
    """Whether the first 64 KiB hold this regex. Files of other formats are neither parsed nor refused."""
    with reading_file(path), path.open("rb") as file:
        return bool(re.search(pattern, file.read(2**16).replace(b"\0", b"")))


def some_of(paths: Sequence[Path]) -> Sequence[Path]:
    """Enough to recognise a format by, from all over the list."""
    return paths[:: len(paths) // _MOST_SAMPLED + 1]


def warn_of_namesakes(images: Iterable[Path], labels: Iterable[Path], root: Path, outcome: str) -> None:
    """Such as a.jpg and its overlay a.png, beside a.xml."""
    by_stem, labelled = defaultdict[str, list[Path]](list), {stem_below(path, root) for path in labels}
    for image in images:
        by_stem[stem_below(image, root)].append(image)
    shared = [
        image for stem, namesakes in by_stem.items() if stem in labelled and len(namesakes) > 1 for image in namesakes
    ]
    warn(f"Several images have the name of one label file, and {outcome}; choose with data.images", shared)


def read_xml(path: Path) -> Element:
    try:
        return ElementTree.fromstring(read_text(path).lstrip())
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not read; export it without them.") from error
    except ParseError as error:
        raise InputError(f"{path} is not valid XML ({error}); export it again.") from error


def lines_of(path: Path) -> list[str]:
    """Without blank lines and comments."""
    return [line for line in map(str.strip, read_text(path).split("\n")) if line and not line.startswith("#")]


def split_lists(root: Path) -> dict[Path, str]:
    """Files such as train.txt, with their split. Pascal VOC has them for several tasks, and Main is for boxes."""
    found = {path: path.stem.lower() for path in files_below(root, 4, [".txt"])}
    lists = {path: SPLIT_OF_WORD.get(stem, stem) for path, stem in found.items() if stem in (*SPLIT_OF_WORD, _BOTH)}
    return {path: split for path, split in lists.items() if path.parent.name.lower() == "main"} or lists


def listed_images(lists: Iterable[Path], images: Collection[Path], root: Path) -> dict[Path, list[Path]]:
    """Which of the images each list names: by name or path, perhaps with more words after it."""
    index, found = by_ending(images, root), dict[Path, list[Path]]()
    for path in lists:
        found[path], unknown = [], []
        for line in lines_of(path):
            spellings = (line.strip('"'), first := re.split(r"[\s,;]", line)[0], first.rpartition(".")[0])
            if fitting := next((index[one] for name in spellings for one in endings(name) if one in index), None):
                found[path] += fitting if len(fitting) == 1 else _nearest(fitting, path, root)
            else:
                unknown.append(line)
        if unknown:
            warn(f"Left out, for want of an image with labels, are {name_some(unknown, 3)} in the list", [path])
    return found


def _nearest(images: Collection[Path], to: Path, root: Path) -> list[Path]:
    """Names repeat from split to split, and from year to year of VOC."""
    split = split_named(to.stem)
    ranks = {image: (shared_depth(image, to), split_named(name_below(image, root)) == split) for image in images}
    best = max(ranks.values())
    return [image for image, rank in ranks.items() if rank == best]


def splits_of(labels: Mapping[Path, Path], root: Path) -> tuple[list[tuple[Path, str]], list[Path]]:
    """Each image with its split, by the lists or else by its folder or its label file's. Also the lists that count."""
    lists, by_split = split_lists(root), defaultdict[str, set[Path]](set)
    listed = {path: images for path, images in listed_images(lists, labels, root).items() if images} if lists else {}
    for path, images in listed.items():
        by_split[lists[path]].update(images)
    if not by_split:
        # A folder around it all may be called anything, such as "test export".
        start = shared_depth(*{path.parent for pair in labels.items() for path in pair})
        folders = {image: [*file.parts[start:-1], *image.parts[start:-1]] for image, file in labels.items()}
        return [(image, split_named("/".join(names)) or "train") for image, names in folders.items()], []
    both = by_split.pop(_BOTH, set())
    if "train" not in by_split:
        by_split["train"] = (both or set(labels)).difference(*by_split.values())
    used = set().union(*by_split.values())
    assume(f"The splits are those of {name_some([name_below(path, root) for path in listed])}.")
    warn("Left out, as no list of a split names them", [image for image in labels if image not in used])
    return [(image, split) for split in SPLIT_SPELLINGS for image in labels if image in by_split[split]], list(listed)
