"""From a file's bands to a model's input: which bands, and how they are scaled.

A model gets [C, H, W] with black at 0 and white at 255: uint8 for photographs, and else float32, which may go beyond.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.data.images import Header, read_bands, read_header, read_image
from raytrain_jobs.data.scan import scan
from raytrain_jobs.data.tiff import is_tiff, read_page, tiff_info
from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import InputError

GREY = 116
"""What padding and missing values become: about ImageNet's mean."""
_IMAGES_MEASURED, _PIXELS_MEASURED = 64, 2**18
_VALUES_AT_ONCE = 2**22
_WHITE_16_BIT = 2**16 - 1
Source = tuple[Path, int | None]
"""A file, and the slice if it is a stack."""


def read_input(path: Path, page: int | None, config: ImageDataSection) -> Tensor:
    if config.reading == 1:
        return read_image(path)
    if config.takes_photographs and not is_tiff(path):
        return read_image(path, exif=config.exif)
    return as_input(*_stored(path, page, config), config, path)


def missing_pixels(path: Path, page: int | None, config: ImageDataSection) -> np.ndarray:
    """Of a TIFF as it is stored, bool [H, W]: where none of the bands in use has data."""
    info = tiff_info(path)
    if info.nodata is None and config.nodata is None and not info.dtype.startswith("float"):
        return np.zeros(info.size, bool)
    bands, nodata = _stored(path, page, config, lambda path, page, exif: read_page(path, page))
    strips = np.array_split(bands, 1 + bands.size // _VALUES_AT_ONCE, axis=1)
    return np.vstack([np.isnan(_without_nodata(_chosen(one, config), nodata, config)).all(axis=0) for one in strips])


def _stored(
    path: Path, page: int | None, config: ImageDataSection, read: Callable[..., np.ndarray] | None = None
) -> tuple[np.ndarray, float | None]:
    """With the value that the file names for no data."""
    read = read or read_bands
    header = read_header(path)
    if page is None and header.pages > 1 and config.pages in ("auto", "slices"):
        raise InputError(f"{path} has {header.pages} pages; give one, or set data.pages to first or channels.")
    nodata = tiff_info(path).nodata if is_tiff(path) else None
    if page is not None and header.pages == 1:  # a stack that was saved as bands
        return read(path, 0, config.exif)[page : page + 1], nodata
    pages = range(header.pages) if page is None and config.pages == "channels" else [page or 0]
    kept = None if isinstance(config.channels, list) and len(pages) == 1 else header.bands
    parts = [read(path, one, config.exif)[:kept] for one in pages]
    return parts[0] if len(parts) == 1 else np.concatenate(parts), nodata


def as_input(bands: np.ndarray, nodata: float | None, config: ImageDataSection, source: object) -> Tensor:
    """`bands` is [C, H, W] as stored."""
    if problem := _misfit(len(bands), bands.dtype.name, config):
        raise InputError(f"{source} {problem}.")
    bands = _chosen(bands, config)
    if isinstance(config.scaling, list):
        image = torch.from_numpy(_without_nodata(bands, nodata, config))
        for strip in image.split(max(1, _VALUES_AT_ONCE // image[:, 0].numel()), dim=1):  # it makes several copies
            strip.copy_(scaled(strip, config.scaling))
    else:
        image = torch.from_numpy(np.array(bands if bands.itemsize == 1 else (bands / 257).round(), np.uint8))
    return image.repeat(3, 1, 1) if len(image) == 1 else image


def _chosen(bands: np.ndarray, config: ImageDataSection) -> np.ndarray:
    return bands[config.channels] if isinstance(config.channels, list) else bands


def _without_nodata(bands: np.ndarray, nodata: float | None, config: ImageDataSection) -> np.ndarray:
    """float32, with NaN for what is missing."""
    with np.errstate(over="ignore"):
        values, marks = bands.astype(np.float32), np.array([nodata, config.nodata], float).astype(np.float32)
    values[np.isin(values, marks) | np.isinf(values)] = np.nan
    return values


def scaled(bands: Tensor, scaling: list[list[float]]) -> Tensor:
    """float32 [..., C, H, W] in the file's units, to the model's."""
    low, high = torch.tensor(scaling).T[:, :, None, None]
    shares = (bands - low) / (high - low)
    inside = shares.clamp(0, 1)
    # Beyond black and white it grows slowly, so that rare hot objects stay apart and cannot overflow float16.
    beyond = (shares - inside).clamp(-1e30, 1e30)
    return torch.where(bands.isnan(), GREY, 255 * (inside + beyond.sign() * (1 + beyond.abs()).log()))


def _misfit(bands: int, dtype: str, config: ImageDataSection) -> str | None:
    has = f"has {bands} band{'s' * (bands > 1)}"
    if isinstance(config.channels, list):
        if max(config.channels) >= bands:
            return f"{has}, and data.channels is {config.channels}; count them from 0, or replace the file"
    elif isinstance(config.scaling, list):
        if bands != len(config.scaling):
            return f"{has}, and this job's images have {len(config.scaling)}; replace it, or choose with data.channels"
    elif bands not in (1, 3):
        return f"{has}, and this job's images are photographs; replace it, or set 'data.channels=[0, 1, 2]'"
    if not isinstance(config.scaling, list) and dtype not in ("uint8", "uint16"):
        return f"has {dtype} pixels, and this job's images are photographs; save it with 8 or 16 bits"
    return None


def resolve_bands(
    config: ImageDataSection, sources: Sequence[Source], headers: Sequence[Header | None], train: int
) -> None:
    """Settles `pages`, `channels` and `scaling` by the first `train` sources, and finds the files that do not fit."""
    known = [(source, header) for source, header in zip(sources, headers, strict=True) if header]
    if config.reading == 1 or not any(headers[:train]):
        return
    _resolve_pages(config, known)

    def kind(source: Source, header: Header) -> tuple[int, str]:
        if source[1] is not None and header.pages == 1:
            return 1, header.dtype
        pages = header.pages if source[1] is None and config.pages == "channels" else 1
        with_alpha = header.has_alpha and isinstance(config.channels, list) and pages == 1
        return header.bands * pages + with_alpha, header.dtype

    kinds = {source: kind(source, header) for source, header in known}
    (bands, dtype), _ = Counter(kinds[source] for source in sources[:train] if source in kinds).most_common(1)[0]
    if isinstance(config.channels, list) and max(config.channels) >= bands:
        raise InputError(f"data.channels is {config.channels}, and the images have {bands} bands; count them from 0.")
    used = len(config.channels) if isinstance(config.channels, list) else bands
    if config.scaling == "auto":
        usual = [source for source in sources[:train] if kinds.get(source) == (bands, dtype)]
        config.scaling = None if dtype == "uint8" and used in (1, 3) else _scaling(config, usual, dtype)
    if config.scaling is None and config.channels == "auto" and bands not in (1, 3):
        config.channels = list(range(bands))
    if isinstance(config.scaling, list) and len(config.scaling) != used:
        problem = f"data.scaling has {len(config.scaling)} pairs, and {used} bands are used"
        raise InputError(f"{problem}; give one for each, or set data.scaling=auto.")
    if config.scaling is None and config.nodata is not None:
        raise InputError("data.nodata has no effect on photographs; remove it, or set data.scaling.")
    for (path, _), (own_bands, own_type) in kinds.items():
        if misfit := _misfit(own_bands, own_type, config):
            fault(path, f"{path} {misfit}.", sample=path)
        elif config.scaling and (own_type == "uint8") != (dtype == "uint8"):
            fault(path, f"{path} has {own_type} pixels, and most images {dtype}; save it as they are.", sample=path)
    if config.channels == "auto" and any(header.has_alpha for _, header in known):
        assume(f"The images' transparency is not used; 'data.channels={list(range(bands + 1))}' makes it a band.")
    if config.exif == "auto":
        _say_what_is_turned([(source[0], header) for source, header in known if header.orientation != 1])


def _resolve_pages(config: ImageDataSection, known: list[tuple[Source, Header]]) -> None:
    stacks = [(source, header) for source, header in known if header.pages > 1 or source[1] is not None]
    if config.pages != "auto" or not stacks:
        return
    if any(page is not None for (_, page), _ in stacks):
        config.pages = "slices"
        assume("Each page of a TIFF is a sample, since its mask has as many pages (data.pages).")
    elif 2 * len(stacks) < len(known):
        config.pages = "first"
        warn("Only the first page is used, since most images have one (data.pages)", [path for (path, _), _ in stacks])
    else:
        config.pages = "channels"
        assume("The pages of a TIFF are its bands, since it has one set of labels; data.pages=first takes only one.")


def _say_what_is_turned(tagged: list[tuple[Path, Header]]) -> None:
    choice = "if the labels were made on the stored pixels, set data.exif=ignore, and else data.exif=apply"
    # A quarter turn of an oblong image shows in the labels' size.
    unseen = [path for path, header in tagged if header.orientation < 5 or header.height == header.width]
    warn(f"Turned by their EXIF orientation ({choice})", unseen)
    if len(unseen) < len(tagged):
        assume(f"{len(tagged) - len(unseen)} images are turned upright by their EXIF orientation; {choice}.")


def _scaling(config: ImageDataSection, sources: list[Source], dtype: str) -> list[list[float]] | None:
    def quantiles(source: Source) -> list[Any]:
        bands, nodata = _stored(*source, config)
        step = max(1, math.isqrt(bands[0].size // _PIXELS_MEASURED))
        values = _without_nodata(_chosen(bands, config)[:, ::step, ::step], nodata, config)
        there = (band[~np.isnan(band)] for band in values)
        return [np.quantile(band, np.linspace(0, 1, 201)).tolist() if band.size else [] for band in there]

    some, scope = sources[:: -(-len(sources) // _IMAGES_MEASURED)], (config.root, config.channels, config.nodata)
    measured = scan(
        "Measuring bands", (*scope, config.pages), some, quantiles, lambda one: [one[0]], lambda one: one[1]
    )
    bands = [np.concatenate(of_band) for of_band in zip(*filter(None, measured), strict=True)]
    if not bands or not all(band.size for band in bands):
        raise InputError(f"A band of the images in {config.root} has no data; choose the others with data.channels.")
    bulk = max(np.ptp(np.quantile(band, [0.1, 0.9])) for band in bands)
    if dtype == "uint16" and len(bands) in (1, 3) and bulk > _WHITE_16_BIT / 8 and config.nodata is None:
        assume("The 16-bit images use their range as photographs do, and are read with 8 bits (data.scaling).")
        return None
    scaling = [_limits(band) for band in bands]
    shown = f"{scaling[0][0]:g} to {scaling[0][1]:g}{' in the first' * (len(bands) > 1)}"
    assume(
        f"{len(bands)} band{'s' * (len(bands) > 1)} of {dtype} (data.channels), scaled by the 0.5th and 99.5th "
        f"percentile of the training images: {shown} (data.scaling). Missing values (data.nodata) become grey."
    )
    return scaling


def _limits(values: np.ndarray) -> list[float]:
    for share in (0.005, 0):
        low, high = (float(f"{limit:.6g}") for limit in np.quantile(values, [share, 1 - share]))
        if low < high:
            return [low, high]
    return [low, low + max(1, abs(low))]


def as_picture(image: Tensor) -> Tensor:
    """uint8 [3, H, W], of the first bands."""
    shown = image[:3] if len(image) > 2 else image[[0, 1, 0]]
    return shown if shown.dtype == torch.uint8 else shown.clamp(0, 255).round().to(torch.uint8)


def jitter(image: Tensor, strength: float) -> Tensor:
    """Brightness, contrast and saturation. Other bands have no saturation, and change together."""
    if image.dtype == torch.uint8 and len(image) == 3:
        return v2.ColorJitter(strength, strength, strength)(image)
    brightness, contrast = 1 + strength * (2 * torch.rand(2) - 1)
    changed = brightness * torch.lerp(image.float().mean((1, 2), keepdim=True), image.float(), contrast)
    return changed.clamp(0, 255).to(torch.uint8) if image.dtype == torch.uint8 else changed
