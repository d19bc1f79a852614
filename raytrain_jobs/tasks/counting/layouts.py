"""Recognises a data set's layout, and reads its head points."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.io

from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.counting.points_csv import read_points_csv
from raytrain_jobs.vision.images import by_stem, find_images, is_hidden
from raytrain_jobs.vision.splits import SPLIT_SPELLINGS, child

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    name: str
    image: Path
    points: np.ndarray
    """float32 [N, 2]: x and y in pixels, as labelled."""


Splits = dict[str, list[Record]]


def read_layout(root: Path, format: str) -> Splits:
    for name, read in _READERS.items():
        if format in ("auto", name) and (splits := read(root)):
            return splits
    if parts := sorted(path.name for path in root.iterdir() if child(path, "train_data", "test_data")):
        raise InputError(f"data.root is {root}, which holds {name_some(parts)}; point it at one of them.")
    expected = "; ".join(shape for name, shape in _SHAPES.items() if format in ("auto", name))
    raise InputError(f"data.root is {root}, which has no layout of data.format {format}; it needs {expected}.")


def _read_shanghaitech(root: Path) -> Splits:
    splits = {}
    for split in SPLIT_SPELLINGS:
        folder = child(root, f"{split}_data")
        if folder is None:
            continue
        images, labels = child(folder, "images"), child(folder, "ground-truth", "ground_truth")
        if images is None or labels is None:
            raise InputError(f"{folder} lacks images/ or ground-truth/; restore them.")
        files = {path.name.lower(): path for path in labels.iterdir()}
        records = []
        for name, image in sorted(by_stem(find_images(images), images).items()):
            if (label := files.get(f"gt_{name.lower()}.mat")) is None:
                raise InputError(f"{image} has no labels; add GT_{name}.mat to {labels}, or remove the image.")
            records.append(Record(name, image, _read_mat(label)))
        splits[split] = records
    return splits


def _read_mat(path: Path) -> np.ndarray:
    try:
        location = scipy.io.loadmat(path, simplify_cells=True)["image_info"]["location"]
        points = np.asarray(location, dtype=np.float32).reshape(-1, 2)
    except Exception as error:  # SciPy raises whatever a damaged file happens to cause
        raise InputError(f"Cannot read image_info.location in {path} ({error!r}); replace the file.") from error
    if not np.isfinite(points).all():
        raise InputError(f"{path} has a point that is not a number; correct it.")
    return points


def _read_csv(root: Path) -> Splits:
    named = {split: child(root, *(f"{name}.csv" for name in names)) for split, names in SPLIT_SPELLINGS.items()}
    tables = {split: path for split, path in named.items() if path}
    if not tables:
        found = sorted(path for path in root.iterdir() if path.suffix.lower() == ".csv" and not is_hidden(path.name))
        if len(found) > 1 and not child(root, "points.csv"):
            raise InputError(
                f"{root} has {name_some([p.name for p in found])}; name the one with the points points.csv."
            )
        tables = {"train": child(root, "points.csv") or found[0]} if found else {}
    images = find_images(root) if tables else []
    splits: Splits = {}
    for file_split, path in tables.items():
        for (split, image), points in read_points_csv(path, images, file_split).items():
            name = image.relative_to(root).as_posix()
            splits.setdefault(split, []).append(Record(name, image, np.array(points, np.float32).reshape(-1, 2)))
    if unlisted := sorted(set(images) - {record.image for records in splits.values() for record in records}):
        names = name_some([path.name for path in unlisted])
        log.warning("Left out, as no row names them (an empty image needs a row with blank x and y): %s.", names)
    return {split: sorted(records, key=lambda record: record.name) for split, records in splits.items()}


_READERS: dict[str, Callable[[Path], Splits]] = {"shanghaitech": _read_shanghaitech, "csv": _read_csv}
_SHAPES = {
    "shanghaitech": "train_data/images/ and train_data/ground-truth/ (shanghaitech)",
    "csv": "images, and a CSV file with the columns image, x and y (csv)",
}
