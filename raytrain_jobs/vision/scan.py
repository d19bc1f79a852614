"""Looks at every file of a data set: in parallel, visibly, and once."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from raytrain_jobs.engine.findings import fault
from raytrain_jobs.engine.hardware import local_cores
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.cache import cache_entry, fill_once
from raytrain_jobs.version import __version__

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
_CHUNK = 32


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
                    fault(file_of(items[len(results)]), str(result))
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
