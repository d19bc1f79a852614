"""A view's masks: finding them, and reading them from any image format."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from PIL import Image, ImageOps

from raytrain_jobs.data.images import opened, read_bands, read_header
from raytrain_jobs.data.listing import child, find_images, images_by_stem, stem_below
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.photographs import same_shape
from raytrain_jobs.tasks.rendering.views import View

_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF")
_MOST_LABELS = 32


def with_chosen_masks(views: list[View], root: Path, folder: Path, config: RenderDataConfig) -> list[View]:
    """A scene's views after `data.masks`. `folder` holds the layout, and may lie below `root`."""
    if config.masks is None:
        return [replace(view, mask=None, dynamic_mask=None) for view in views]
    if config.masks == "auto":
        unnamed = None if any(view.mask for view in views) else child(folder, "masks", "mask")
        if unnamed and find_images(unnamed):
            fix = f"to leave out what is black in them, set data.masks={unnamed.relative_to(root).as_posix()}"
            assume(f"The cameras name no masks, so those in {unnamed.name}/ are not used; {fix}.")
        return views
    masks = images_by_stem(root / config.masks)

    def mask_of(image: Path) -> Path | None:
        """COLMAP calls the mask of a.jpg a.jpg.png."""
        parts = stem_below(image, Path()).split("/")
        names = ("/".join(parts[start:]) + end for start in range(len(parts)) for end in (image.suffix, "", "_mask"))
        return next((masks[name] for name in names if name in masks), None)

    views = [replace(view, mask=mask_of(view.image)) for view in views]
    if not any(view.mask for view in views):
        problem = f"data.masks is {config.masks!r}, but {root / config.masks} has no image that is named as a view is"
        raise InputError(f"{problem}; give the masks' folder, from data.root.")
    warn(f"Used whole, as {config.masks} has no mask for them", [view.image for view in views if not view.mask])
    return views


def read_silhouette(view: View, reading: int = 2, path: Path | None = None) -> np.ndarray:
    """uint8 [H, W]: 1 where the view's mask, or the one at `path`, is not black."""
    path, is_turned = cast(Path, path or view.mask), view.exif != "ignore"
    marked: np.ndarray
    if reading > 1 and (header := read_header(path)).dtype not in ("uint8", "bool") and not header.has_alpha:
        marked = (read_bands(path, exif="apply" if is_turned else "ignore") > 0).max(axis=0)
    else:
        with opened(path) as file:
            image, is_lossy = ImageOps.exif_transpose(file) if is_turned else file, file.format in _LOSSY
            marked = _brightness(np.array(image, np.int32)) != 0 if reading == 1 else _marked(image, is_lossy)
    size, marked = (view.camera.lens.width, view.camera.lens.height), marked.astype(np.uint8)
    if view.pose is None and marked.shape[::-1] != size and same_shape(marked.shape[::-1], size):
        marked = cv2.resize(marked, size, interpolation=cv2.INTER_NEAREST_EXACT)  # only the images were reduced
    require_size(view, marked, path)
    return marked


def _brightness(values: np.ndarray) -> np.ndarray:
    values = np.atleast_3d(values)
    return values[..., : 1 if values.shape[2] < 3 else 3].max(axis=2)  # without alpha


def _marked(image: Image.Image, is_lossy: bool) -> np.ndarray:
    # A palette that starts dark shows labels, of which 0 is the background.
    shows_colours = image.mode == "P" and max((image.getpalette() or [0])[:3]) > 127
    values = _brightness(np.array(image.convert("RGBA") if shows_colours or image.mode == "CMYK" else image))
    marked = values > (values.max() / 2 if is_lossy and values.max() > _MOST_LABELS else 0)
    if not image.has_transparency_data or (opaque := np.array(image.convert("RGBA"))[..., 3] > 0).all():
        return marked
    # Cut-outs and white on nothing; then one colour throughout; then black on a clear sheet.
    return next((found for found in (marked & opaque, marked) if found.any()), opaque)


def require_size(view: View, values: np.ndarray, path: object) -> None:
    lens, (height, width) = view.camera.lens, values.shape[:2]
    if (width, height) != (lens.width, lens.height):
        fix = "turn it as the camera's image lies" if (height, width) == (lens.width, lens.height) else "resize it"
        raise InputError(f"{path} is {width} x {height}, but its camera is {lens.width} x {lens.height}; {fix}.")


def usable_pixels(view: View, reading: int) -> np.ndarray | None:
    """uint8 [H, W]: 1 where a scene's masks leave a pixel in. None is all."""
    parts = [read_silhouette(view, reading)] if view.mask else []
    if view.dynamic_mask:
        parts.append(1 - read_silhouette(view, path=view.dynamic_mask))
    if view.crop_radius:
        width, height = view.camera.lens.width, view.camera.lens.height
        rows, columns = np.ogrid[:height, :width]
        parts.append(np.hypot(columns - (width - 1) / 2, rows - (height - 1) / 2) <= view.crop_radius * width)
    return np.min(parts, axis=0).astype(np.uint8) if parts else None


@lru_cache(maxsize=8)
def pixels_with_rays(lens: Lens) -> np.ndarray:
    """bool [H * W]"""
    return np.isfinite(lens.directions(np.arange(lens.width * lens.height))[:, 0])


def in_silhouette(view: View, reading: int) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from world points, [N, 3], to which are in the view's sight, and which in or near its mask."""
    marked = cv2.dilate(read_silhouette(view, reading), np.ones((5, 5), np.uint8))

    def locate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns, rows = view.camera.project(points).round().clip(-1, 2**20).astype(int).T
        in_sight = (rows >= 0) & (rows < marked.shape[0]) & (columns >= 0) & (columns < marked.shape[1])
        return in_sight, in_sight & (marked[rows * in_sight, columns * in_sight] > 0)

    return locate
