"""Looks at every file of a data set: in parallel, visibly, and once."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from raytrain_jobs.config.job import local_cores
from raytrain_jobs.data.cache import cache_entry, fill_once
from raytrain_jobs.data.images import read_image, upright_size
from raytrain_jobs.data.validation import fault, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.version import __version__

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
_CHUNK = 32
_DARK = "dark "


def read_each(doing: str, items: Sequence[T], read: Callable[[T], R], file_of: Callable[[T], Path]) -> list[R | None]:
    """None stands for an item whose fault was collected."""

    def read_chunk(start: int) -> list[R | InputError]:
        return [_or_error(read, item) for item in items[start : start + _CHUNK]]

    results: list[R | None] = []
    pool = ThreadPoolExecutor(min(16, local_cores()) if not items or _is_local(file_of(items[0])) else 16)
    try:
        for chunk in pool.map(read_chunk, range(0, len(items), _CHUNK)):
            for result in chunk:
                if isinstance(result, InputError):
                    fault(file := file_of(items[len(results)]), str(result), sample=file)
                results.append(None if isinstance(result, InputError) else result)
            log.debug("%s", doing, extra={"progress": (len(results), len(items))})
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _is_local(path: Path) -> bool:
    return "://" not in str(path)


def _or_error(read: Callable[[T], R], item: T) -> R | InputError:
    try:
        return read(item)
    except InputError as error:
        return error


def scan(
    doing: str, scope: object, items: Sequence[T], measure: Callable[[T], Any], files_of: Callable[[T], Sequence[Path]]
) -> list[Any]:
    """As `read_each`, for JSON values that are remembered until one of an item's files changes.

    `scope` is the data set, and whatever else the values depend on.
    """
    entry, known = cache_entry("scans", __version__, doing, scope), {}
    with suppress(OSError, ValueError):
        known = json.loads(entry.read_bytes())
    keys = [hashlib.blake2b(b"".join(_stamps(files_of(item))), digest_size=12).hexdigest() for item in items]
    new = [number for number, key in enumerate(keys) if key not in known]
    results = read_each(doing, [items[number] for number in new], measure, lambda item: files_of(item)[0])
    if new:
        known |= {keys[number]: result for number, result in zip(new, results, strict=True) if result is not None}
        with suppress(OSError):  # a cache that cannot be written only costs time
            fill_once(entry, lambda: False, lambda partial: partial.write_text(json.dumps(known)))
    return [known.get(key) for key in keys]


def _stamps(files: Sequence[Path]) -> Iterator[bytes]:
    for file in files:
        yield os.fsencode(str(file))
        with suppress(OSError):  # measuring says what is wrong
            status = file.stat()
            yield repr((status.st_size, status.st_mtime_ns, getattr(status, "st_ctime_ns", 0))).encode()


def image_sizes(root: str, images: Sequence[Path]) -> list[Sequence[int] | None]:
    """(height, width), from the headers."""
    return scan("Reading image headers", root, images, upright_size, lambda image: [image])


def warn_of_shared_files(train: Sequence[Path], val: Sequence[Path]) -> None:
    warn("In both train and val, which flatters the score", sorted(set(train) & set(val), key=str))


def check_pixels(root: str, splits: Mapping[str, Sequence[Path]]) -> None:
    """Decodes every image, and finds those that another split has under another name."""
    images = list(dict.fromkeys(image for images in splits.values() for image in images))
    digests = dict(zip(images, scan("Decoding images", root, images, _digest, lambda image: [image]), strict=True))
    dark = [image for image, digest in digests.items() if digest and digest.startswith(_DARK)]
    warn("Nearly black, as 12-bit values in a 16-bit file are; stretch them to the full range", dark)
    places: dict[str, dict[str, Path]] = defaultdict(dict)
    copies: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for split, members in splits.items():
        for image in filter(digests.get, members):
            for other, original in places[digests[image]].items():
                if other != split and (original != image or split == "test"):
                    copies[other, split] += [original, image]
            places[digests[image]].setdefault(split, image)
    for (first, second), files in copies.items():
        warn(f"The same image is in both {first} and {second}, which flatters the score", list(dict.fromkeys(files)))


def _digest(image: Path) -> str:
    pixels = read_image(image).permute(1, 2, 0).contiguous().numpy()
    return _DARK * int(0 < pixels.max() <= 16) + hashlib.blake2b(pixels.data, digest_size=12).hexdigest()
