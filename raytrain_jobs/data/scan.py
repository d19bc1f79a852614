"""Looks at every file of a data set: in parallel, visibly, and once."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from raytrain_jobs.config.job import local_cores
from raytrain_jobs.config.text_files import read_bytes
from raytrain_jobs.data.cache import cache_entry, digest_of, fill_once
from raytrain_jobs.data.images import Header, read_bands, read_header
from raytrain_jobs.data.parts import Part
from raytrain_jobs.data.paths import access_of
from raytrain_jobs.data.validation import fault, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.version import __version__

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
_CHUNK = 32
_MANY_ITEMS = 1000
_INDEX_FORMAT = 1
_DARK = "dark "


def read_each(
    doing: str,
    items: Sequence[T],
    read: Callable[[T], R],
    file_of: Callable[[T], Path],
    sample_of: Callable[[T], object] | None = None,
) -> list[R | None]:
    """None stands for an item whose fault was collected. That spoils `sample_of` it, by default its file's sample."""

    size = max(1, min(_CHUNK, len(items) // 64))  # a few shards are as much work as many images

    def read_chunk(start: int) -> list[R | InputError]:
        return [_or_error(read, item) for item in items[start : start + size]]

    results: list[R | None] = []
    pool = ThreadPoolExecutor(min(16, local_cores()) if not items or _is_local(file_of(items[0])) else 16)
    try:
        for chunk in pool.map(read_chunk, range(0, len(items), size)):
            for result in chunk:
                if isinstance(result, InputError):
                    item = items[len(results)]
                    fault(file_of(item), str(result), sample=(sample_of or file_of)(item))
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
    doing: str,
    scope: object,
    items: Sequence[T],
    measure: Callable[[T], Any],
    files_of: Callable[[T], Sequence[Path]],
    page_of: Callable[[T], int | None] = lambda item: None,
    *,
    spoils_file: bool = False,
    is_index: bool = False,
) -> list[Any]:
    """As `read_each`, for JSON values that are remembered until one of an item's files changes.

    `scope` is the data set, and whatever else the values depend on. A fault is the first file's, and spoils the sample
    of the last, unless it `spoils_file`. What `is_index` is small and takes long to make, so it outlasts a release.
    """
    if not items:
        return []
    name = digest_of(_INDEX_FORMAT if is_index else __version__, doing, scope)
    stored = access_of(files_of(items[0])[0]).scans
    entry, known = cache_entry("scans", name) if is_index or not stored else None, dict[str, Any]()
    with suppress(OSError, ValueError):
        known = json.loads(entry.read_bytes()) if entry else {}
    if stored:
        known |= stored.known(name, is_worth_loading=is_index or len(items) > _MANY_ITEMS)
    keys = [_stamp(files_of(item), page_of(item)) for item in items]
    new = [number for number, key in enumerate(keys) if key not in known]
    results = read_each(
        doing,
        [items[number] for number in new],
        measure,
        lambda item: files_of(item)[0],
        lambda item: None if spoils_file else sample_key(files_of(item)[-1], page_of(item)),
    )
    known |= {keys[number]: result for number, result in zip(new, results, strict=True) if result is not None}
    if new and entry:
        with suppress(OSError):  # a cache that cannot be written only costs time
            fill_once(entry, lambda: False, lambda partial: partial.write_text(json.dumps(known)))
    if stored:
        stored.add({name: {key: known[key] for key in keys if key in known}})
    return [known.get(key) for key in keys]


def _stamp(files: Sequence[Path], page: int | None) -> str:
    parts: list[object] = [page]
    for file in files:
        parts.append(str(file))
        if isinstance(file, Part) and file.piece:  # it tells which column of a shard this is
            parts.append(file.piece.identity)
        with suppress(OSError):  # measuring says what is wrong
            status = file.stat()
            parts += [status.st_size, status.st_mtime_ns, getattr(status, "st_ctime_ns", 0)]
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def sample_key(image: Path, page: int | None) -> str:
    return str(image) if page is None else f"{image}#{page}"


def image_headers(root: str, images: Sequence[Path]) -> list[Header | None]:
    found = scan("Reading image headers", root, images, read_header, lambda image: [image])
    return [Header(*one) if one else None for one in found]


def image_sizes(root: str, images: Sequence[Path], exif: str = "apply") -> list[Sequence[int] | None]:
    """(height, width), from the headers."""
    return [header.size(exif) if header else None for header in image_headers(root, images)]


def same_bytes(root: str, files: Sequence[Path]) -> list[object]:
    """A value for each file that only its duplicates share. Only files of equal size are read."""

    def digest(file: Path) -> str:
        return hashlib.blake2b(read_bytes(file), digest_size=12).hexdigest()

    def size_of(file: Path) -> int:
        with suppress(OSError):  # its reader says what is wrong
            return file.stat().st_size
        return 0

    sizes = list(map(size_of, files))
    uses = Counter(sizes)
    alike = [file for file, size in zip(files, sizes, strict=True) if size > 0 and uses[size] > 1]
    digests = dict(zip(alike, scan("Looking for duplicates", root, alike, digest, lambda file: [file]), strict=True))
    return [digests.get(file) or number for number, file in enumerate(files)]


def warn_of_shared_files(train: Sequence[Path], val: Sequence[Path]) -> None:
    warn("In both train and val, which flatters the score", sorted(set(train) & set(val), key=str))


def check_pixels(root: str, splits: Mapping[str, Sequence[Path]], is_scaled: bool = False) -> None:
    """Decodes every image, and finds those that another split has under another name."""
    images = list(dict.fromkeys(image for images in splits.values() for image in images))
    digests = dict(zip(images, scan("Decoding images", root, images, _digest, lambda image: [image]), strict=True))
    dark = [image for image, digest in digests.items() if digest and digest.startswith(_DARK) and not is_scaled]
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
    header, digest, brightest = read_header(image), hashlib.blake2b(digest_size=12), 0.0
    for page in range(header.pages):
        bands = read_bands(image, page)[: header.bands]
        digest.update((bands.repeat(3, 0) if len(bands) == 1 else bands).transpose(1, 2, 0).tobytes())
        brightest = max(brightest, float(bands.max()) / (257 if header.dtype == "uint16" else 1))
    return _DARK * int(0 < brightest <= 16) + digest.hexdigest()
