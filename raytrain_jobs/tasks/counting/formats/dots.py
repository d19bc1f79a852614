"""Dot images: for each image a blank one of its size, with a dot on each object."""

import re
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from scipy import ndimage

from raytrain_jobs.data.images import opened
from raytrain_jobs.data.label_files import some_of, splits_of
from raytrain_jobs.data.listing import IMAGE_SUFFIXES, ImageFinder, find_images, label_files, name_below, shared_depth
from raytrain_jobs.data.pairing import pair_by_name
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.scan import scan
from raytrain_jobs.data.shapes import LabelledImage, Shape, ShapeLabels, as_points
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.counting.config import CountDataConfig

_DOT_WORDS = re.compile(r"dot|point|centroid", re.IGNORECASE)
_LABEL_WORDS = re.compile(r"label|annot|truth|mask|target|(?<![a-z])gt", re.IGNORECASE)
_LARGEST_DOT, _MOST_COLOURS = 150, 8
_USUALLY_COVERED, _MOST_COVERED = 0.05, 0.3
_MOST_TOUCHING = 3  # dots of one pixel
_TWO_DOTS = 1.6  # times the usual area


@data_format(
    "dots",
    tasks=["counting"],
    looks_like="an image of dots for each image, with `dots` in its name or folder",
    keys=["images", "labels", "dots"],
    order=LATER + 700,
)
def read_dots(root: Path, config: CountDataConfig) -> ShapeLabels | None:
    if config.labels:
        labels, others = label_files(root, config.labels, tuple(IMAGE_SUFFIXES)), set[Path]()
    else:
        labels, others = _by_name(root, config)
    if not labels:
        return None
    images = ImageFinder(root, config.images).images
    images = [image for image in images if image not in others] if not config.images else images
    not_images = set(labels)
    files = pair_by_name(images := [image for image in images if image not in not_images], labels, root)
    if not files:
        problem = f"No image in {root} goes by its name with a dot image, such as {name_below(labels[0], root)}"
        raise InputError(f"{problem}; name the images in data.images, and the dot images in data.labels.")
    paired = set(files.values())
    warn("Left out, for want of a dot image", [image for image in images if image not in files])
    warn("Left out, for want of an image", [] if config.images else [path for path in labels if path not in paired])
    measured = _measure(list(files.values()), config)
    colours = {colour for _, dots in measured.values() for *_, colour in dots}
    splits, lists = splits_of(files, root)
    found = []
    for image, split in splits:
        if files[image] in measured:
            (height, width), dots = measured[files[image]]
            by_colour: dict[str, list[list[float]]] = {}
            for x, y, _, colour in dots:
                by_colour.setdefault(colour if len(colours) <= _MOST_COLOURS else "dot", []).append([x, y])
            shapes = [Shape(colour, as_points(points)) for colour, points in by_colour.items()]
            found.append(LabelledImage(name_below(image, root), split, image, files[image], (height, width), shapes))
    return ShapeLabels(found, sources=lists)


def _by_name(root: Path, config: CountDataConfig) -> tuple[list[Path], set[Path]]:
    """The dot images, and all that are named as labels. A mask is no dot image unless its spots are small and few."""
    every = find_images(root)
    start = shared_depth(*{path.parent for path in every})
    names = {path: "/".join(path.parts[start:]) for path in every}
    groups = [[path for path in every if words.search(names[path])] for words in (_DOT_WORDS, _LABEL_WORDS)]
    groups = [group for group in groups if 0 < len(group) < len(every)]
    for group in groups:
        areas, pixels = list[int](), 0
        for path in some_of(group)[::4]:
            with suppress(InputError):
                (height, width), dots = _dots(path, "blobs")
                areas, pixels = areas + [area for _, _, area, _ in dots], pixels + height * width
        is_sparse = sum(areas) < _USUALLY_COVERED * pixels or _DOT_WORDS.search(names[group[0]])
        if config.format == "dots" or (areas and median(areas) <= _LARGEST_DOT and is_sparse):
            return group, {path for group in groups for path in group}
    return [], set()


def _measure(paths: list[Path], config: CountDataConfig) -> dict[Path, Any]:
    """Two dots of one pixel may touch, so the whole set decides whether a pixel or a spot is an object."""

    def read(paths: list[Path], kind: str) -> dict[Path, Any]:
        found = scan("Reading dot images", (config.root, kind), paths, partial(_dots, kind=kind), lambda path: [path])
        return {path: one for path, one in zip(paths, found, strict=True) if one}

    if config.dots in ("pixels", "values"):
        return read(paths, config.dots)
    found = read(paths, "blobs")
    areas = Counter(area for _, dots in found.values() for _, _, area, _ in dots)
    usual = median(areas.elements()) if areas else 1
    larger = [path for path, (_, dots) in found.items() if any(area >= _TWO_DOTS * usual for _, _, area, _ in dots)]
    if usual == 1 and config.dots == "auto":
        others = "data.dots=blobs joins those that touch, and data.dots=values takes its value for a number of objects"
        assume(f"Each marked pixel of a dot image is one object, since most stand alone; {others}.")
        odd = {path for path in larger if median(area for _, _, area, _ in found[path][1]) > _MOST_TOUCHING}
        warn("These have larger dots than the rest, and each spot counts once", sorted(odd, key=str))
        return found | read([path for path in larger if path not in odd], "pixels")
    assume(f"Each spot of a dot image is one object, at its centre; they have about {usual:g} pixels (data.dots).")
    warn("Spots that are much larger than most count once, though they may be dots that touch", larger)
    return found


def _dots(path: Path, kind: str) -> list[Any]:
    """The height and width, and for each dot its x, y, area and colour."""
    with opened(path) as image:
        is_lossy, is_grey = image.format == "JPEG", image.mode in ("1", "L", "F") or image.mode.startswith("I")
        pixels = np.atleast_3d(np.asarray(image if is_grey else image.convert("RGBA"), np.float32))
    if (pixels % 1 != 0).any():
        raise InputError(f"{path} has fractions in it, as a density map does; give its points, or a dot for each.")
    pixels = pixels if is_grey else pixels * (pixels[..., 3:] > 0)
    blank = np.median(pixels[:: len(pixels) // 64 + 1].reshape(-1, pixels.shape[2]), axis=0)
    contrast = abs(pixels - blank).max(axis=2)
    marked = contrast > (max(32, contrast.max() / 2) if is_lossy else 0)
    if marked.mean() > _MOST_COVERED and len(np.unique(contrast)) > 2 * _MOST_COLOURS:
        raise InputError(f"{path} is not blank between its dots; save the dots without the picture under them.")
    rows, columns = np.nonzero(marked)
    spots = ndimage.label(marked, np.ones((3, 3)))[0][rows, columns] - 1 if kind == "blobs" else np.arange(len(rows))
    areas, order = np.bincount(spots), np.lexsort([contrast[rows, columns], spots])
    peaks = order[np.cumsum(areas) - 1]
    x, y = (np.bincount(spots, places + 0.5) / areas for places in (columns, rows))
    values = pixels[rows[peaks], columns[peaks], :3].astype(int).tolist()
    colours = ["dot" if is_lossy else f"value {one[0]}" if is_grey else f"#{bytes(one).hex()}" for one in values]
    dots = list(zip(x.round(3).tolist(), y.round(3).tolist(), areas.tolist(), colours, strict=True))
    if kind == "values":
        dots = [(*dot[:3], "dot") for dot, value in zip(dots, values, strict=True) for _ in range(max(value))]
    return [list(marked.shape), dots]
