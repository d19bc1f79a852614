"""The published data sets, which have a file of points for each image."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from raytrain_jobs.config.text import read_bytes, read_json, read_text
from raytrain_jobs.engine.findings import fault, warn
from raytrain_jobs.engine.listing import IMAGE_SUFFIXES, entries
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.config import Data
from raytrain_jobs.tasks.counting.layouts.tools import has_shapes
from raytrain_jobs.tasks.counting.records import Record, Splits, as_points
from raytrain_jobs.vision.images import by_stem, find_images
from raytrain_jobs.vision.layouts import SPLIT_SPELLINGS, child, split_folders, subfolders
from raytrain_jobs.vision.scan import read_each


def read_shanghaitech(root: Path, config: Data) -> Splits:
    splits = {}
    for split in SPLIT_SPELLINGS:
        if folder := child(root, f"{split}_data"):
            images, labels = child(folder, "images"), child(folder, "ground-truth", "ground_truth")
            if images is None or labels is None:
                raise InputError(f"{folder} lacks images/ or ground-truth/; restore them.")
            splits[split] = _records(
                _images_in(images), labels, "GT_{}.mat", lambda path: _mat(path)["image_info"]["location"]
            )
    return splits


def read_qnrf(root: Path, config: Data) -> Splits:
    return {
        split: _records(_images_in(folder), folder, "{}_ann.mat", _annotated_points)
        for split, folder in split_folders(root).items()
        if _has(folder, "_ann.mat")
    }


def read_nwpu(root: Path, config: Data) -> Splits:
    folders = [path for path in subfolders(root) if path.name.lower().startswith("images")]
    if not folders or not (labels := child(root, "mats", "jsons")):
        return {}
    if any(map(has_shapes, entries(labels)[:1])):  # LabelMe's files, in a folder of the same name
        return {}
    images = {name: path for folder in folders for name, path in _images_in(folder).items()}
    pattern, read = ("{}.mat", _annotated_points) if labels.name.lower() == "mats" else ("{}.json", _json_points)
    listed = {}
    for split in ("train", "val"):  # the test images have no labels
        if path := child(root, f"{split}.txt"):
            names = [line.split()[0] for line in read_text(path).split("\n") if line.strip()]
            if missing := [name for name in names if name not in images]:
                fault(path, f"{path} lists {name_some(missing)}, without an image; add them or remove the lines.")
            listed[split] = {name: images[name] for name in names if name in images}
    return {
        split: _records(chosen, labels, pattern, read, not listed)
        for split, chosen in (listed or {"train": images}).items()
    }


def read_jhu(root: Path, config: Data) -> Splits:
    def read(path: Path) -> Any:
        return [line.split()[:2] for line in read_text(path).split("\n") if line.strip()]

    return _by_split(root, "gt", ".txt", read, _images_in)


def read_preprocessed(root: Path, config: Data) -> Splits:
    def images_in(folder: Path) -> dict[str, Path]:
        return by_stem((path for path in entries(folder) if path.suffix.lower() in {".npy", *IMAGE_SUFFIXES}), folder)

    return _by_split(root, "labels", ".npy", lambda path: np.load(io.BytesIO(read_bytes(path))), images_in)


def _by_split(
    root: Path,
    label_folder: str,
    suffix: str,
    read: Callable[[Path], Any],
    images_in: Callable[[Path], dict[str, Path]],
) -> Splits:
    found = {split: (child(path, "images"), child(path, label_folder)) for split, path in split_folders(root).items()}
    return {
        split: _records(images_in(images), labels, "{}" + suffix, read)
        for split, (images, labels) in found.items()
        if images and labels and _has(labels, suffix)
    }


def _has(folder: Path, ending: str) -> bool:
    return any(path.name.lower().endswith(ending) for path in entries(folder))


def _images_in(folder: Path) -> dict[str, Path]:
    return by_stem(find_images(folder), folder)


def _mat(path: Path) -> dict[str, Any]:
    return scipy.io.loadmat(io.BytesIO(read_bytes(path)), simplify_cells=True)


def _annotated_points(path: Path) -> Any:
    return _mat(path)["annPoints"]


def _json_points(path: Path) -> Any:
    """NWPU's pairs, or CCLabeler's points and boxes, which both count."""
    content = read_json(path)
    points = [(point["x"], point["y"]) if isinstance(point, dict) else point for point in content["points"]]
    boxes = [box for box in content.get("boxes") or [] if isinstance(box, dict)]
    return points + [((box["sx"] + box["ex"]) / 2, (box["sy"] + box["ey"]) / 2) for box in boxes]


def _records(
    images: dict[str, Path], labels: Path, pattern: str, read: Callable[[Path], Any], is_whole: bool = True
) -> list[Record]:
    """`pattern` makes a label file's name from its image's. With `is_whole`, every label file should have an image."""
    suffix = Path(pattern).suffix
    files = {
        f"{name}{suffix}".lower(): path
        for name, path in by_stem((p for p in entries(labels) if p.suffix.lower() == suffix), labels).items()
    }
    labelled = []
    for name, image in sorted(images.items()):
        if label := files.pop(pattern.format(name).lower(), None):
            labelled.append((name, image, label))
        else:
            fault(image, f"{image} has no labels; add {pattern.format(name)} to {labels}, or remove the image.")
    warn("Left out, for want of an image", list(files.values()) if is_whole else [])

    def record(entry: tuple[str, Path, Path]) -> Record:
        name, image, label = entry
        try:
            return Record(name, image, as_points(read(label)))
        except InputError:
            raise
        except Exception as error:  # SciPy raises whatever a damaged file happens to cause
            raise InputError(f"Cannot read the points in {label} ({error!r}); replace the file.") from error

    return list(filter(None, read_each("Reading labels", labelled, record, lambda entry: entry[2])))
