"""LLFF: poses_bounds.npy, with a row for each image in the order of their names."""

import io
import re
from pathlib import Path

import numpy as np

from raytrain_jobs.config.text import read_bytes
from raytrain_jobs.engine.findings import checking
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, Lens
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.layouts.holdout import with_validation
from raytrain_jobs.tasks.rendering.records import Layout, View
from raytrain_jobs.vision.images import find_images, stem_below, upright_size
from raytrain_jobs.vision.layouts import child, subfolders


def image_folder(root: Path) -> Path:
    """images/, or else the largest of the reduced copies, such as images_4/."""
    found = {
        int(match[1] or 1): path
        for path in subfolders(root)
        if (match := re.fullmatch(r"images(?:_(\d+))?", path.name.lower()))
    }
    if not found:
        raise InputError(f"{root} has cameras but no images/ folder; add it.")
    return found[min(found)]


def lens_for(image: Path, lens: Lens) -> Lens:
    """A lens that was calibrated at another size, for the image as it is stored."""
    height, width = upright_size(image)
    if abs(lens.width * height / (lens.height * width) - 1) > 0.02:
        raise InputError(
            f"{image} is {width} x {height}, but its camera is {lens.width} x {lens.height}; use the calibrated images."
        )
    return lens.resized(width, height)


def read(root: Path, config: Data) -> Layout | None:
    if (path := child(root, "poses_bounds.npy")) is None:
        return None
    folder = image_folder(root)
    images, rows = find_images(folder), _read_rows(path)
    if len(rows) != len(images):
        raise InputError(f"{path} has {len(rows)} poses, and {folder} {len(images)} images; keep only the posed ones.")
    views = []
    for image, row in zip(images, rows, strict=True):
        down, right, backward, position, (height, width, focal) = row[:15].reshape(3, 5).T
        lens = Lens(round(width), round(height), focal, focal, (width - 1) / 2, (height - 1) / 2)
        with checking(image):
            camera = Camera.from_opengl(lens_for(image, lens), np.column_stack([right, -down, backward, position]))
            views.append(View(stem_below(image, folder), image, camera))
    depths = (float(rows[:, 15].min()), float(np.median(2 / (1 / rows[:, 15] + 1 / rows[:, 16]))))
    return Layout(with_validation({"train": views}, config), depths=depths)


def _read_rows(path: Path) -> np.ndarray:
    try:
        rows = np.load(io.BytesIO(read_bytes(path))).astype(np.float64)
        if (
            rows.ndim != 2
            or rows.shape[1] != 17
            or not np.isfinite(rows).all()
            or rows[:, [4, 9, 14, 15, 16]].min() <= 0
        ):
            raise ValueError("it needs 17 finite numbers an image, with positive sizes and depths")
    except (ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} ({error}); make it again with LLFF's imgs2poses.") from error
    return rows
