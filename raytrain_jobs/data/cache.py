"""This node's cache: fetched data, decoded parts of files, and scans. Any of it may be deleted between runs."""

import fcntl
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Literal

from raytrain_jobs.errors import InputError

RESERVE_BYTES = 2 * 2**30
"""The cache leaves this much of its disk for checkpoints and Ray."""
_DEFAULT_SHARE_OF_DISK = 0.8
_SHARE_AFTER_EVICTION = 0.9  # each eviction lists the whole cache, so it makes room for many files
_DISK_BLOCK = 4096
_EVICTED_KINDS = ("data", "decoded")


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


def digest_of(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode(errors="backslashreplace")).hexdigest()[:32]


def cache_entry(kind: str, *identity: object) -> Path:
    digest = digest_of(*identity)
    return cache_folder() / kind / digest[:2] / digest[2:]


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """Against other threads and processes. filelock will not do: it polls, and a worker's threads meet here often."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked process may have the descriptor too
        os.close(descriptor)


def fill_once(entry: Path, is_whole: Callable[[], bool], write: Callable[[Path], object]) -> None:
    """For an entry that is never evicted. Of the processes that want it, one writes it."""
    if not is_whole():
        with _locked(entry.parent):
            if not is_whole():
                _write_whole(entry, entry.with_name(f".{entry.name}.partial"), write)


def _write_whole(entry: Path, partial: Path, write: Callable[[Path], object]) -> None:
    """What a killed process has left is never seen, and is replaced."""
    try:
        write(partial)
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class Piece:
    """Bytes that are slow to get, and stay in the cache until they are the least recently used of a full one."""

    kind: Literal["data", "decoded"]
    """Bytes as a bucket has them, or made from other bytes. The `size` of those is an estimate."""
    identity: tuple[object, ...]
    size: int
    read: Callable[[], bytes] = field(compare=False)
    limit_mb: int | None = None
    suffix: str = ""

    def open(self) -> IO[bytes]:
        with suppress(OSError):
            return self._used().open("rb")
        content = self.fetch()
        return self.open() if content is None else io.BytesIO(content)

    def content(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    def file(self) -> Path | None:
        """None where the cache has no room for it."""
        self.fetch()
        with suppress(OSError):
            return self._used()
        return None

    def fetch(self) -> bytes | None:
        """Brings it into the cache. Returns its content, unless it was there already."""
        with ExitStack() as stack:
            with suppress(OSError):  # a cache that cannot be written only costs time
                stack.enter_context(_locked(self._entry.parent))
                self._used().open("rb").close()
                return None
            if self.size > _SHARE_AFTER_EVICTION * self.room:
                return _kept_in_memory(self)
            content = self.read()
            with suppress(OSError):
                _admit(self._entry, content, self.limit_mb)
            return content

    @property
    def room(self) -> int:
        """The most that the cache may hold."""
        with suppress(OSError), pause_in_writing() as account:
            return _limit(self.limit_mb, _bytes_used(account))
        return 0

    @property
    def _entry(self) -> Path:
        return cache_entry(self.kind, *self.identity).with_suffix(self.suffix[:16])

    def _used(self) -> Path:
        """Raises OSError unless it is in the cache. A power cut can leave a file short."""
        size = (entry := self._entry).stat().st_size
        if size != self.size if self.kind == "data" else not size:
            raise FileNotFoundError(entry)
        os.utime(entry)
        return entry


@lru_cache(16)  # a block serves many samples, and a file is opened several times for one
def _kept_in_memory(piece: Piece) -> bytes:
    return piece.read()


def pause_in_writing() -> AbstractContextManager[int]:
    """No other process writes a piece meanwhile. The lock's file holds the size of all pieces."""
    return _locked(cache_folder())


def _bytes_used(account: int) -> int:
    if not (written := os.pread(account, 8, 0)):
        _note(account, _evict_down_to(2**63))
        return _bytes_used(account)
    return int.from_bytes(written)


def _note(account: int, used: int) -> None:
    os.pwrite(account, used.to_bytes(8), 0)


def _limit(limit_mb: int | None, used: int) -> int:
    within_reach = shutil.disk_usage(cache_folder()).free + used
    wanted = int(_DEFAULT_SHARE_OF_DISK * within_reach) if limit_mb is None else limit_mb * 2**20
    return max(0, min(wanted, within_reach - RESERVE_BYTES))


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK


def _admit(entry: Path, content: bytes, limit_mb: int | None) -> None:
    with pause_in_writing() as account:
        used, size = _bytes_used(account), _on_disk(len(content))
        if size > (limit := _limit(limit_mb, used)):
            return
        if used + size > limit:
            used = _evict_down_to(int(_SHARE_AFTER_EVICTION * limit) - size)
        _note(account, used + size)  # first, since too large a figure only brings the next eviction forward
        _write_whole(entry, cache_folder() / ".incoming.partial", lambda partial: partial.write_bytes(content))


def _evict_down_to(most: int) -> int:
    """Returns what is left."""
    files = []
    for folder in (folder for kind in _EVICTED_KINDS for folder in cache_folder().glob(f"{kind}/??")):
        with os.scandir(folder) as inside:
            found = ((one.stat(), one.path) for one in inside if one.name != ".lock")
            files += [(status.st_mtime_ns, _on_disk(status.st_size), path) for status, path in found]
    used = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if used <= most:
            break
        Path(path).unlink(missing_ok=True)
        used -= size
    return used
