"""Data in a bucket as `pathlib` paths, so that readers need not know where their files are.

universal-pathlib will not do: users' tasks hand these paths to libraries, which needs `__fspath__`.
"""

import errno
import io
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, ClassVar, Self

from pyarrow import fs

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.data.cache import Piece
from raytrain_jobs.data.stored_scans import StoredScans
from raytrain_jobs.errors import explained
from raytrain_jobs.storage.buckets import Uri, open_bucket, read_range, with_retries

_LEAST_RASTER_BYTES, _RASTER_READ_AHEAD = 16 * 2**20, 2**20


@dataclass(frozen=True)
class Access:
    """How a data set is read. It travels with every path below its root, and so reaches a user's `find_images`."""

    retry_seconds: float = 60.0
    also_read: Collection[str] = ()
    cache_mb: int | None = None
    scans: StoredScans | None = None
    in_windows: bool = False
    """Large TIFFs are never fetched or decoded whole."""


_DEFAULT = Access()


def access_for(job: Job) -> Access:
    return Access(seconds(job.run.timeout), job.data.also_read, job.run.disk_cache_mb)


def access_of(path: Path) -> Access:
    return getattr(path, "access", _DEFAULT)


def data_path(location: str | os.PathLike[str], access: Access = _DEFAULT) -> Path:
    """An absolute local path, or a path into a listing of the URI as it is now."""
    if "://" in str(location):
        store = _Store(Uri.parse(str(location)), access.retry_seconds)
        return type("RemotePath", (_RemotePath,), {"store": store, "access": access})(f"{store.scheme}:/{store.root}")
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 (never raises)
    is_plain = not (access.also_read or access.scans or access.in_windows) and access.cache_mb is None
    return path if is_plain else type("LocalPath", (_LocalPath,), {"access": access})(path)


def version_of(path: Path) -> tuple[object, ...]:
    """It tells a file from any other, and from itself after a change."""
    if isinstance(path, _RemotePath):
        return path.identity
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def open_in_place(path: Path, read_ahead: int = 2**16) -> IO[bytes]:
    """For a file too large to fetch whole. What is read from a bucket does not stay in the cache."""
    return io.BufferedReader(_Ranges(path), read_ahead) if isinstance(path, _RemotePath) else path.open("rb")


def range_piece(path: Path, start: int, size: int) -> Piece | None:
    """None for a local file."""
    if not isinstance(path, _RemotePath):
        return None
    read = partial(path.store.download_range, path.key, start, size)
    return Piece("data", (*path.identity, start), size, read, path.access.cache_mb)


class _LocalPath(PosixPath):
    def __reduce__(self) -> tuple[type[Path], tuple[str]]:
        return Path, (str(self),)


class _Store:
    """One listing of everything below a URI answers all questions but what a file holds."""

    def __init__(self, uri: Uri, retry_seconds: float) -> None:
        self.scheme, self.root, self.options = uri.scheme, uri.path, uri.options
        self._filesystem = open_bucket(uri)
        with explained((OSError, ValueError), f"Cannot list {uri}", "check the URI and your credentials"):
            top = self._filesystem.get_file_info(self.root)
            self._filesystem = with_retries(self._filesystem, retry_seconds)  # it has answered, so it is not misspelt
            below = fs.FileSelector(self.root, allow_not_found=True, recursive=True)
            entries = [top] if top.is_file else self._filesystem.get_file_info(below)
        self._owner, self._reopen = os.getpid(), partial(open_bucket, uri, retry_seconds)
        self.files = {entry.path: (entry.size, entry.mtime_ns or 0) for entry in entries if entry.is_file}
        self.folders: dict[str, set[str]] = defaultdict(set)
        for key in self.files:
            while key != self.root:
                key, _, name = key.rpartition("/")
                self.folders[key].add(name)

    def _connected(self) -> fs.FileSystem:
        if self._owner != os.getpid():  # a loader process must not use its parent's connections
            self._filesystem, self._owner = self._reopen(), os.getpid()
        return self._filesystem

    def download(self, key: str) -> bytes:
        with self._connected().open_input_file(key) as stream:
            return stream.read()

    def download_range(self, key: str, start: int, size: int) -> bytes:
        return read_range(self._connected(), key, start, size)


class _Ranges(io.RawIOBase):
    def __init__(self, path: "_RemotePath") -> None:
        self._path, self._size, self._place = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._size - self._place)) <= 0:
            return 0
        content = self._path.store.download_range(self._path.key, self._place, size)
        buffer[: len(content)] = content
        self._place += len(content)
        return len(content)


class UriPath(PosixPath):
    """pathlib would drop one of a URI's slashes."""

    def __str__(self) -> str:
        return re.sub(r"^(s3|gs):/(?!/)", r"\1://", super().__str__())


class _RemotePath(UriPath):
    """pathlib keeps a path's class through `/` and `parent`, so each store has a subclass."""

    store: ClassVar[_Store]
    access: ClassVar[Access]

    def __fspath__(self) -> str:
        """A local copy, for libraries that want a file name. It stays until the cache evicts it."""
        self.stat()
        if (local := self.piece and self.piece.file()) is None:
            fix = "use its open() or iterdir() method, or for a file make room (run.disk_cache_mb)"
            raise OSError(errno.EIO, f"It has no local copy; {fix}", str(self))
        return str(local)

    @property
    def key(self) -> str:
        return os.path.normpath("/".join(self.parts[1:]))

    @property
    def identity(self) -> tuple[object, ...]:
        return self.store.scheme, self.store.options, self.key, self.store.files[self.key]

    @property
    def piece(self) -> Piece | None:
        if not self.is_file():
            return None
        read, size = partial(self.store.download, self.key), self.store.files[self.key][0]
        return Piece("data", self.identity, size, read, self.access.cache_mb, self.suffix)

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        if not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        size, changed = self.store.files.get(self.key, (0, 0))
        mode = stat.S_IFDIR if self.is_dir() else stat.S_IFREG
        return SimpleNamespace(st_size=size, st_mtime_ns=changed, st_mode=mode)

    def exists(self, **unused: object) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self, **unused: object) -> bool:
        return self.key in self.store.files

    def is_dir(self, **unused: object) -> bool:
        return self.key in self.store.folders

    def resolve(self, strict: bool = False) -> Self:
        return self

    def absolute(self) -> Self:
        return self

    def iterdir(self) -> Generator[Self]:
        return (self / name for name in sorted(self.store.folders.get(self.key, ())))

    def glob(self, pattern: Any, **unused: object) -> Any:
        found = [self]
        for part in PurePosixPath(pattern).parts:
            if part == "**":
                found = list(dict.fromkeys(folder for path in found for folder, _, _ in path.walk()))
            elif part == "..":
                found = [path / part for path in found if path.is_dir()]
            else:
                found = [entry for path in found for entry in path.iterdir() if fnmatchcase(entry.name, part)]
        return (path for path in found if path.is_dir() or not str(pattern).endswith("/"))

    def rglob(self, pattern: Any, **unused: object) -> Any:
        return self.glob(f"**/{pattern}")

    def walk(
        self, top_down: bool = True, *unused: object, **more: object
    ) -> Iterator[tuple[Self, list[str], list[str]]]:
        if not self.is_dir():
            return
        folders = [path.name for path in self.iterdir() if path.is_dir()]
        level = (self, folders, [path.name for path in self.iterdir() if path.is_file()])
        if top_down:
            yield level
        for name in folders:
            yield from (self / name).walk(top_down)
        if not top_down:
            yield level

    def open(self, mode: str = "r", buffering: int = -1, *text_options: Any, **more: Any) -> IO[Any]:  # type: ignore[override]
        if (piece := self.piece) is None or not mode.startswith("r"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        is_raster = self.access.in_windows and self.suffix.lower() in (".tif", ".tiff")
        in_place = is_raster and piece.size >= _LEAST_RASTER_BYTES
        stream = open_in_place(self, _RASTER_READ_AHEAD) if in_place else piece.open()
        return stream if "b" in mode else io.TextIOWrapper(stream, *text_options, **more)
