"""Fits posed photographs to their cameras: EXIF orientation, size, and those that have no pose."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from raytrain_jobs.data.images import read_header
from raytrain_jobs.data.listing import IMAGE_SUFFIXES
from raytrain_jobs.data.validation import assume, warn
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.tasks.rendering.config import Exif, RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens

_NO_PHOTOGRAPH = re.compile(r"^dynamic_mask_|\.alpha\.|_(depth|normal|disp)[_.]")


def same_shape(size: tuple[float, float], other: tuple[float, float]) -> bool:
    return bool(abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= 0.02)


def choose_exif(sizes: Mapping[Path, tuple[float, float] | None], config: RenderDataConfig) -> Exif:
    """`sizes` has each photograph's camera's (width, height), if stated. Without a choice, `auto` stays and turns."""
    if config.exif != "auto" or config.reading == 1:
        return config.exif
    tagged, votes_for_upright = [], 0
    for path, size in sizes.items():
        with suppress(InputError):  # reading its view says what is wrong
            header = read_header(path)
            tagged += [path.name] if header.orientation > 1 else []
            if size:
                upright, stored = (same_shape(size, header.size(exif)[::-1]) for exif in ("apply", "ignore"))
                votes_for_upright += upright - stored
    if not tagged:
        return "auto"
    found = f"{len(tagged)} photographs have an EXIF orientation ({name_some(tagged, 3)})"
    if votes_for_upright > 0:
        assume(f"{found}. They are turned by it, since their cameras have the upright size (data.exif).")
        return "apply"
    why = "since COLMAP, instant-ngp and nerfstudio pose the stored pixels"
    assume(f"{found}. They are not turned, {why}; if the poses are of the upright ones, set data.exif=apply.")
    return "ignore"


def lens_for(image: Path, lens: Lens, exif: Exif) -> Lens:
    """A lens that was calibrated at another size, for the image as it is read."""
    height, width = (header := read_header(image)).size(exif)
    if not same_shape(size := (lens.width, lens.height), (width, height)):
        other: Exif = "apply" if exif == "ignore" else "ignore"
        fix = f"set data.exif={other}" if same_shape(size, header.size(other)[::-1]) else None
        sizes = f"is {width} x {height}, but its camera is {lens.width} x {lens.height}"
        raise InputError(f"{image} {sizes}; {fix or 'use the calibrated images'}.")
    return lens.resized(width, height)


def warn_of_unposed(files: Iterable[Path], known: Iterable[Path], source: object) -> None:
    images = {file for file in files if file.suffix.lower() in IMAGE_SUFFIXES and not _NO_PHOTOGRAPH.search(file.name)}
    unposed = sorted(images.difference(known), key=str)
    warn(f"{len(unposed)} images have no pose in {source}, and are left out", unposed)
