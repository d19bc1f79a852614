"""This node's cache: fetched data, unpacked files and scans. Any of it may be deleted between runs."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from raytrain_jobs.errors import InputError

RESERVE_BYTES = 2 * 2**30
"""The cache leaves this much of its disk for checkpoints and Ray."""


def cache_folder() -> Path:
    if chosen := os.environ.get("RAYTRAIN_JOBS_CACHE"):
        folder = Path(chosen).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = Path(tempfile.gettempdir(), f"raytrain-jobs-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user; set RAYTRAIN_JOBS_CACHE to a folder of your own.")
    return folder


def cache_entry(kind: str, *identity: object) -> Path:
    digest = hashlib.sha256(repr(identity).encode(errors="backslashreplace")).hexdigest()
    return cache_folder() / kind / digest[:2] / digest[2:32]


def has_room(size: int) -> bool:
    return shutil.disk_usage(cache_folder()).free >= size + RESERVE_BYTES


def fill_once(entry: Path, is_whole: Callable[[], bool], write: Callable[[Path], object]) -> None:
    """Of the processes that want an entry, one writes it. What a killed one left is never seen, and is replaced."""
    if is_whole():
        return
    entry.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(entry.parent / ".lock"):
        if is_whole():
            return
        partial = entry.with_name(f".{entry.name}.partial")
        _remove(partial)
        try:
            write(partial)
            partial.replace(entry)
        finally:
            _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
