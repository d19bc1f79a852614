"""YOLO: a text file for each image, with a line an object, and a data.yaml or a file of class names."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.text_files import MOST_BYTES, parse_yaml, read_text
from raytrain_jobs.data import listing
from raytrain_jobs.data.label_files import lines_of, listed_images, some_of, splits_of, starts_with
from raytrain_jobs.data.listing import SPLIT_OF_WORD, label_files, name_below, split_named
from raytrain_jobs.data.pairing import pair_by_name
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.scan import image_sizes, read_each
from raytrain_jobs.data.shapes import MALFORMED, LabelledImage, Shape, ShapeLabels, as_points
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, explained, name_some

_YAML = (".yaml", ".yml")
_NAME_FILES = re.compile(r"(_?classes|labels|class_names)\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)
_NOT_LABELS = re.compile(rf"readme.*|license.*|(trainval|{'|'.join(SPLIT_OF_WORD)})\.txt", re.IGNORECASE)
_FIRST_ROW = rb"\A\W*\d+(\.0*)?([ \t,;]+-?[01]([.,]\d+)?(e-\d+)?|[ \t,;]+\d(\.\d+)?e-\d+){4}(\s|[,;]|\Z)"
_MOST_OVERHANG = 1.0  # in image sides
_Names = dict[int, str]


@data_format(
    "yolo",
    tasks=["counting", "segmentation"],
    looks_like="a text file of boxes or outlines for each image, with data.yaml or classes.txt",
    keys=["images", "labels"],
    order=LATER + 50,
)
def read_yolo(root: Path, config: ImageDataSection) -> ShapeLabels | None:
    named = label_files(root, config.labels, (".txt", *_YAML)) if config.labels else []
    if config.labels and not named:
        return None
    texts = [path for path in named if path.suffix.lower() == ".txt"] or label_files(root, None, ".txt", 30)
    texts = [path for path in texts if not (_NAME_FILES.fullmatch(path.name) or _NOT_LABELS.fullmatch(path.name))]
    is_certain = config.format == "yolo" or any(starts_with(path, _FIRST_ROW) for path in some_of(texts))
    if not texts or not (is_certain or any(path.parent.name == "labels" for path in texts)):
        return None
    yaml, settings = _settings(root, [path for path in named if path.suffix.lower() in _YAML])
    if not (yaml or is_certain):
        return None
    images = listing.ImageFinder(root, config.images).images
    files = _pair(images, texts, root)
    splits, lists = _yaml_splits(yaml, settings, images, files, root) if yaml else ([], [])
    if not splits:
        splits, lists = splits_of(files, root)
    if not splits:
        found = f"{name_some([name_below(path, root) for path in texts], 2)} look like YOLO's labels"
        raise InputError(f"{found}, but no image in {root} has the name of one; add the images, or check data.root.")
    used = {image for image, _ in splits}
    warn("Left out, for want of labels", [image for image in images if image not in used and image not in files])
    paired = set(files.values())
    warn("Left out, for want of an image", [] if config.images else [path for path in texts if path not in paired])
    tables = {yaml: _yaml_names(yaml, settings)} if yaml else _name_files(root)
    sizes = image_sizes(config.root, [image for image, _ in splits], config.exif)

    by_folder = {path.parent: path for path in reversed(tables)}  # LabelImg keeps a classes.txt in each

    def read(item: tuple[tuple[Path, str], Sequence[int]]) -> LabelledImage:
        (image, split), (height, width) = item
        file = files.get(image) or yaml or image
        table = next((by_folder[folder] for folder in file.parents if folder in by_folder), next(iter(tables), None))
        own = _shapes(file, (width, height), table, tables[table] if table else {}, settings) if image in files else []
        return LabelledImage(name_below(image, root), split, image, file, None, own)

    items = [(entry, size) for entry, size in zip(splits, sizes, strict=True) if size]
    found_images = list(
        filter(None, read_each("Reading labels", items, read, lambda item: files.get(item[0][0], root)))
    )
    names = [name for table in tables.values() for _, name in sorted(table.items())]
    if not names:
        assume("No data.yaml or classes.txt names the classes, so they go by their numbers.")
        names = sorted({shape.category for one in found_images for shape in one.shapes}, key=lambda x: (len(x), x))
    return ShapeLabels(found_images, list(dict.fromkeys(names)), True, [*tables, *lists])


def _settings(root: Path, chosen: list[Path]) -> tuple[Path | None, dict[str, Any]]:
    """The data set's YAML file, with its keys in lower case."""
    paths = chosen or [one for one in label_files(root, None, _YAML, 3) if starts_with(one, rb"(?m)^\W*(names|nc)\s*:")]
    if not paths:
        return None, {}
    first, *others = sorted(paths, key=lambda path: (len(path.parts), path.stem.lower() not in ("data", "dataset")))
    if others:
        names = name_some([name_below(path, root) for path in others])
        if any(len(path.parts) == len(first.parts) and path.parent != first.parent for path in others):
            raise InputError(
                f"{root} has several data sets ({name_below(first, root)}, {names}); point data.root at one."
            )
        assume(f"{name_below(first, root)} gives the classes and splits, and not {names}; data.labels chooses.")
    if not isinstance(settings := parse_yaml(read_text(first, MOST_BYTES), str(first)), dict):
        raise InputError(f"{first} has no keys; give it names, train and val.")
    return first, {str(key).lower(): value for key, value in settings.items()}


def _yaml_names(yaml: Path, settings: dict[str, Any]) -> _Names:
    with explained(MALFORMED, f"{yaml} has names that are no list, nor a name for each number", "correct them"):
        if isinstance(names := settings.get("names") or [], str):
            raise TypeError(repr(names))
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        found = {int(number): str(name) for number, name in numbered}
        if found and settings.get("nc") not in (None, len(found), str(len(found))):
            warn(f"Its {len(found)} names are taken, though nc is {settings['nc']}", [yaml])
        return found


def _name_files(root: Path) -> dict[Path, _Names]:
    found = listing.files_below(root, 4, (".txt", ".names", ".labels"))
    return {path: dict(enumerate(lines_of(path))) for path in found if _NAME_FILES.fullmatch(path.name)}


def _pair(images: list[Path], texts: list[Path], root: Path) -> dict[Path, Path]:
    """As YOLO does: under labels/ in place of images/, or beside the image. Only where that finds none, by name."""
    by_stem, files = {listing.stem_below(path, root).lower(): path for path in texts}, {}
    for image in images:
        stem = listing.stem_below(image, root).lower()
        if file := by_stem.get(re.sub(r"^(.*/)?(jpeg)?images/", r"\1labels/", stem)) or by_stem.get(stem):
            files[image] = file
    return files or pair_by_name(images, texts, root)


def _yaml_splits(
    yaml: Path, settings: dict[str, Any], images: list[Path], files: dict[Path, Path], root: Path
) -> tuple[list[tuple[Path, str]], list[Path]]:
    """Nothing if its paths lead to no training image."""
    names, lists = {image: name_below(image, root) for image in images}, list[Path]()
    by_split, notes = dict[str, list[Path]](), []
    for key in (key for key in settings if key in SPLIT_OF_WORD and settings[key]):
        members = by_split.setdefault(split := SPLIT_OF_WORD[key], [])
        for entry in settings[key] if isinstance(settings[key], list) else [settings[key]]:
            if (place := _place(str(entry), str(settings.get("path") or ""), yaml, root)) is None:
                found = [image for image in images if split_named(names[image].rpartition("/")[0]) == split]
                notes.append(f"{key}: {entry}, which is not there" + ", so its folder goes by name" * bool(found))
            elif place.is_dir():
                start = f"{name_below(place, root)}/".lstrip("/")
                found = [image for image in images if names[image].startswith(start)]
            else:
                found = listed_images([place], images, root)[place]
                lists.append(place)
            members += found
    for note in notes:
        assume(f"{yaml.name} has {note}.")
    if not any(image in files for image in by_split.get("train", [])):
        return [], []
    for split, other in (("test", "val"), ("test", "train"), ("val", "train")):
        if by_split.get(split) and set(by_split[split]) == set(by_split.get(other, [])):
            assume(f"{yaml.name} gives {split} the same images as {other}, so they are used only for {other}.")
            del by_split[split]
    listed = {image for members in by_split.values() for image in members}
    warn(f"Left out, as no split of {yaml.name} has them", [image for image in files if image not in listed])
    splits = []
    for split, members in by_split.items():
        bare = [image for image in members if image not in files]
        if are_empty := 2 * len(bare) <= len(members):  # more, and the labelling is probably unfinished
            warn("Taken as empty, as YOLO takes images without a label file (data.images can leave them out)", bare)
        splits += [(image, split) for image in dict.fromkeys(members) if are_empty or image in files]
    return splits, lists


def _place(entry: str, base: str, yaml: Path, root: Path) -> Path | None:
    """A folder or list below `root`. Roboflow's paths begin with a `../` too many, and others' on another machine."""
    entry, home = entry.replace("\\", "/"), name_below(yaml.parent, root)
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    tails = [tail for tail in tails if split_named(tail) == split_named("/".join(parts[-2:]))]
    for tail in (entry, *tails):
        for start in (posixpath.join(home, base), home, posixpath.basename(base.rstrip("/")), ""):
            relative = posixpath.normpath(posixpath.join(start, tail))
            with suppress(OSError, ValueError):
                if not relative.startswith(("/", "..")) and (root / relative).exists():
                    return root / relative
    return None


def _shapes(
    file: Path, scale: tuple[int, int], table: Path | None, names: _Names, settings: dict[str, Any]
) -> list[Shape]:
    found = []
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        if (line := line.strip()) and not line.startswith("#"):
            is_spaced = len(words := line.replace(", ", " ").split()) > 1  # then a comma is a decimal one
            cells = [word.replace(",", ".") for word in words] if is_spaced else line.split(",")
            where, fix = f"{file}, line {number},", "write a class's number, then shares of the width and height"
            with explained(MALFORMED, f"{where} is not a YOLO label", fix):
                index, *values = map(float, cells)
                if index < 0 or not index.is_integer():
                    raise ValueError(f"{cells[0]} is no class")
                if names and index not in names:
                    raise InputError(f"{where} has the class {cells[0]}, which {table} does not name; add it there.")
                name = names.get(int(index), f"class {int(index)}")
                found.append(_shape(name, values, scale, settings.get("kpt_shape")))
    return found


def _shape(name: str, values: list[float], scale: tuple[int, int], keypoints: list[int] | None) -> Shape:
    """A box, a box with a score, an outline (as an oriented box is), or a box with keypoints."""
    rest = values[4:]
    if not keypoints and rest and len(rest) % 3 == 0 and {*rest[2::3]} <= {0, 1, 2} and (len(rest) % 2 or 2 in rest):
        keypoints = [len(rest) // 3, 3]
    if keypoints and rest:
        joints = np.reshape(rest, keypoints)
        joints = joints[(joints[:, :2] >= 0).all(axis=1) & (joints[:, 2:] if keypoints[1] > 2 else joints).any(axis=1)]
        return Shape(name, as_points(joints[:, :2] * scale), _shape(name, values[:4], scale, None).box, is_pose=True)
    if len(values) < 4 or (len(values) > 5 and len(values) % 2):
        raise ValueError(f"it has {len(values) + 1} numbers")
    shares = values if len(values) > 5 else values[:4]
    if not all(-_MOST_OVERHANG <= share <= 1 + _MOST_OVERHANG for share in shares):
        raise ValueError("its numbers are not between 0 and 1")
    if len(shares) > 4:
        return Shape(name, polygons=[np.reshape(shares, (-1, 2)) * scale])
    x, y, width, height = (share * side for share, side in zip(shares, scale * 2, strict=True))
    return Shape(name, box=(x - width / 2, y - height / 2, width, height))
