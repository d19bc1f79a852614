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
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, ClassVar, Self

from pyarrow import fs

from raytrain_jobs.data.cache import cache_entry, fill_once, has_room
from raytrain_jobs.errors import explained
from raytrain_jobs.storage.buckets import Uri, open_bucket, with_retries


def data_path(location: str | os.PathLike[str], retry_seconds: float = 60.0, also_read: Collection[str] = ()) -> Path:
    """An absolute local path, or a path into a listing of the URI as it is now.

    `also_read` travels with the path and all paths below it, so that it reaches a user's call of `find_images`.
    """
    if "://" in str(location):
        store = _Store(Uri.parse(str(location)), retry_seconds)
        kind = type("RemotePath", (_RemotePath,), {"store": store, "also_read": also_read})
        return kind(f"{store.scheme}:/{store.root}")
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 (never raises)
    return type("LocalPath", (_LocalPath,), {"also_read": also_read})(path) if also_read else path


class _LocalPath(PosixPath):
    def __reduce__(self) -> tuple[type[Path], tuple[str]]:
        return Path, (str(self),)


class _Store:
    """One listing of everything below a URI answers all questions but what a file holds."""

    def __init__(self, uri: Uri, retry_seconds: float) -> None:
        self.scheme, self.root, self._options = uri.scheme, uri.path, uri.options
        self._filesystem = open_bucket(uri)
        with explained((OSError, ValueError), f"Cannot list {uri}", "check the URI and your credentials"):
            top = self._filesystem.get_file_info(self.root)
            below = fs.FileSelector(self.root, allow_not_found=True, recursive=True)
            entries = [top] if top.is_file else self._filesystem.get_file_info(below)
        self._filesystem = with_retries(self._filesystem, retry_seconds)
        self._owner, self._reopen = os.getpid(), partial(open_bucket, uri, retry_seconds)
        self.files = {entry.path: (entry.size, entry.mtime_ns or 0) for entry in entries if entry.is_file}
        self.folders: dict[str, set[str]] = defaultdict(set)
        for key in self.files:
            while key != self.root:
                key, _, name = key.rpartition("/")
                self.folders[key].add(name)

    def download(self, key: str) -> bytes:
        if self._owner != os.getpid():  # a loader process must not use its parent's connections
            self._filesystem, self._owner = self._reopen(), os.getpid()
        with self._filesystem.open_input_file(key) as stream:
            return stream.read()

    def cached(self, key: str) -> Path | None:
        """None where the disk is short. A file that changes in the bucket gets another entry."""
        size = self.files[key][0]
        entry = cache_entry("data", self.scheme, self._options, key, self.files[key])
        entry = entry.with_suffix(PurePosixPath(key).suffix[:16])

        def is_whole() -> bool:
            return entry.is_file() and entry.stat().st_size == size

        if not is_whole() and not has_room(size):
            return None
        fill_once(entry, is_whole, lambda file: file.write_bytes(self.download(key)))
        return entry


class _RemotePath(PosixPath):
    """pathlib keeps a path's class through `/` and `parent`, so each store has a subclass."""

    store: ClassVar[_Store]

    def __str__(self) -> str:
        return re.sub(r"^(s3|gs):/(?!/)", r"\1://", super().__str__())

    def __fspath__(self) -> str:
        """A local copy, for libraries that want a file name."""
        self.stat()
        if self.is_dir() or (local := self.store.cached(self._key)) is None:
            raise OSError(errno.EIO, "It has no local copy; use its open() or iterdir() method", str(self))
        return str(local)

    @property
    def _key(self) -> str:
        return os.path.normpath("/".join(self.parts[1:]))

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        if not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        size, changed = self.store.files.get(self._key, (0, 0))
        mode = stat.S_IFDIR if self.is_dir() else stat.S_IFREG
        return SimpleNamespace(st_size=size, st_mtime_ns=changed, st_mode=mode)

    def exists(self, **unused: object) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self, **unused: object) -> bool:
        return self._key in self.store.files

    def is_dir(self, **unused: object) -> bool:
        return self._key in self.store.folders

    def resolve(self, strict: bool = False) -> Self:
        return self

    def absolute(self) -> Self:
        return self

    def iterdir(self) -> Generator[Self]:
        return (self / name for name in sorted(self.store.folders.get(self._key, ())))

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
        if not self.is_file() or not mode.startswith("r"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        local = None
        with suppress(OSError):  # a cache that cannot be written only costs time
            local = self.store.cached(self._key)
        stream = local.open("rb") if local else io.BytesIO(self.store.download(self._key))
        return stream if "b" in mode else io.TextIOWrapper(stream, *text_options, **more)
