"""The published data sets, which have a file of points for each image."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.io
from numpy.typing import ArrayLike

from raytrain_jobs.config.text_files import read_bytes, read_json, read_text
from raytrain_jobs.data import listing
from raytrain_jobs.data.arrays import load_array
from raytrain_jobs.data.label_files import some_of, starts_with
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.scan import read_each
from raytrain_jobs.data.shapes import as_points
from raytrain_jobs.data.splits import Layout
from raytrain_jobs.data.validation import fault, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.points import PointRecord

_ReadPoints = Callable[[Path], ArrayLike]


@data_format("shanghaitech", tasks=["counting"], looks_like="train_data/images/ and train_data/ground-truth/", order=10)
def read_shanghaitech(root: Path, config: CountDataConfig) -> Layout[PointRecord] | None:
    folders = {split: folder for split in listing.SPLIT_SPELLINGS if (folder := listing.child(root, f"{split}_data"))}
    truths = {split: listing.child(folder, "ground-truth", "ground_truth") for split, folder in folders.items()}
    if _yields(config) or not any(labels and _has(labels, ".mat") for labels in truths.values()):
        return None
    splits = {}
    for split, folder in folders.items():
        if (images := listing.child(folder, "images")) is None or (labels := truths[split]) is None:
            raise InputError(f"{folder} lacks images/ or ground-truth/; restore them.")
        splits[split] = _records(listing.images_by_stem(images), labels, "GT_{}.mat", _locations)
    return Layout(splits)


@data_format("qnrf", tasks=["counting"], looks_like="Train/, with a *_ann.mat beside each image", order=20)
def read_qnrf(root: Path, config: CountDataConfig) -> Layout[PointRecord] | None:
    if _yields(config):
        return None
    folders = {split: folder for split, folder in listing.split_folders(root).items() if _has(folder, "_ann.mat")}
    splits = {s: _records(listing.images_by_stem(at), at, "{}_ann.mat", _annotated_points) for s, at in folders.items()}
    return Layout(splits) if splits else None


@data_format("nwpu", tasks=["counting"], looks_like="images/ or images_part1/, and mats/ or jsons/", order=30)
def read_nwpu(root: Path, config: CountDataConfig) -> Layout[PointRecord] | None:
    folders = [path for path in listing.subfolders(root) if path.name.lower().startswith("images")]
    if _yields(config) or not folders or not (labels := listing.child(root, "mats", "jsons")):
        return None
    images = {name: path for folder in folders for name, path in listing.images_by_stem(folder).items()}
    pattern, read = ("{}.mat", _annotated_points) if labels.name.lower() == "mats" else ("{}.json", _json_points)
    names = {pattern.format(name).lower() for name in images}
    own = some_of([path for path in listing.entries(labels) if path.name.lower() in names])
    if not own or (read is _json_points and not any(map(_is_of_points, own))):  # another format's, in such a folder
        return None
    listed, lists = {}, []
    for split in ("train", "val"):  # the test images have no labels
        if path := listing.child(root, f"{split}.txt"):
            wanted = [line.split()[0] for line in read_text(path).split("\n") if line.strip()]
            for name in (name for name in wanted if name not in images):
                fault(path, f"{path} lists {name}, without an image; add it or remove the line.", sample=name)
            listed[split] = {name: images[name] for name in wanted if name in images}
            lists.append(path)
    chosen = listed or {"train": images}
    splits = {split: _records(files, labels, pattern, read, not listed) for split, files in chosen.items()}
    return Layout(splits, sources=lists)


def _is_of_points(path: Path) -> bool:
    return starts_with(path, rb'"(points|human_num)"') and not starts_with(path, rb'"(shapes|original_width)"')


def _yields(config: CountDataConfig) -> bool:
    """Globs ask for one of the formats that take them."""
    return config.format == "auto" and bool(config.images or config.labels)


@data_format("jhu", tasks=["counting"], looks_like="train/images/ and train/gt/", order=40)
def read_jhu(root: Path, config: CountDataConfig) -> Layout[PointRecord] | None:
    def read(path: Path) -> ArrayLike:
        return [line.split()[:2] for line in read_text(path).split("\n") if line.strip()]

    return None if _yields(config) else _by_split(root, "gt", ".txt", read, listing.images_by_stem)


@data_format("preprocessed", tasks=["counting"], looks_like="train/images/ and train/labels/*.npy", order=50)
def read_preprocessed(root: Path, config: CountDataConfig) -> Layout[PointRecord] | None:
    def images_in(folder: Path) -> dict[str, Path]:
        return _files_in(folder, ".npy", *listing.IMAGE_SUFFIXES)

    def read(path: Path) -> ArrayLike:
        return load_array(io.BytesIO(read_bytes(path)))

    return None if _yields(config) else _by_split(root, "labels", ".npy", read, images_in)


def _by_split(root: Path, labels_in: str, suffix: str, read: _ReadPoints, images_in: Callable) -> Layout | None:
    splits = {}
    for split, folder in listing.split_folders(root).items():
        images, labels = listing.child(folder, "images"), listing.child(folder, labels_in)
        if images and labels and _has(labels, suffix):
            splits[split] = _records(images_in(images), labels, "{}" + suffix, read)
    return Layout(splits) if splits else None


def _has(folder: Path, ending: str) -> bool:
    return any(path.name.lower().endswith(ending) for path in listing.entries(folder))


def _files_in(folder: Path, *suffixes: str) -> dict[str, Path]:
    return listing.by_stem((path for path in listing.entries(folder) if path.suffix.lower() in suffixes), folder)


def _mat(path: Path) -> dict[str, np.ndarray]:
    return scipy.io.loadmat(io.BytesIO(read_bytes(path)), simplify_cells=True)


def _locations(path: Path) -> ArrayLike:
    return _mat(path)["image_info"]["location"]


def _annotated_points(path: Path) -> ArrayLike:
    return _mat(path)["annPoints"]


def _json_points(path: Path) -> ArrayLike:
    """NWPU's pairs, or CCLabeler's points and boxes, which both count."""
    content = read_json(path)
    points = [(point["x"], point["y"]) if isinstance(point, dict) else point for point in content["points"]]
    boxes = [box for box in content.get("boxes") or [] if isinstance(box, dict)]
    return points + [((box["sx"] + box["ex"]) / 2, (box["sy"] + box["ey"]) / 2) for box in boxes]


def _records(
    images: dict[str, Path], labels: Path, pattern: str, read: _ReadPoints, is_whole: bool = True
) -> list[PointRecord]:
    """`pattern` makes a label file's name from its image's. With `is_whole`, every label file should have an image."""
    suffix = Path(pattern).suffix
    files = {f"{name}{suffix}".lower(): path for name, path in _files_in(labels, suffix).items()}
    labelled = []
    for name, image in sorted(images.items()):
        if label := files.pop(pattern.format(name).lower(), None):
            labelled.append((name, image, label))
        else:
            fix = f"add {pattern.format(name)} to {labels}, or remove the image"
            fault(image, f"{image} has no labels; {fix}.", sample=image)
    warn("Left out, for want of an image", list(files.values()) if is_whole else [])

    def record(entry: tuple[str, Path, Path]) -> PointRecord:
        name, image, label = entry
        try:
            return PointRecord(name, image, as_points(read(label)), file=label)
        except InputError:
            raise
        except Exception as error:  # SciPy raises whatever a damaged file happens to cause
            raise InputError(f"Cannot read the points in {label} ({error!r}); replace the file.") from error

    return list(filter(None, read_each("Reading labels", labelled, record, lambda entry: entry[2])))
