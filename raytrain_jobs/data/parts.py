"""A part of a file as a path of its own: a sample in a shard, or a window of a raster. Readers take it for a file."""

import errno
import io
import os
import stat
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

from raytrain_jobs.data.cache import Piece
from raytrain_jobs.data.paths import Access, UriPath, access_of


class Part(UriPath):
    """Its parent and other paths made from it are mere names."""

    whole: Path | None = None
    piece: Piece | None = None
    """What must be in the cache to read it."""
    block: int | None = None
    """In a shard: the parts of one block are read together."""
    sample: str | None = None
    """In a shard: the name of its sample."""
    access: Access
    _size: int
    _content: Callable[[], bytes]

    @classmethod
    def of(cls, whole: Path, name: str, size: int, content: Callable[[], bytes], piece: Piece | None) -> Self:
        part = cls(*whole.parts, name.lstrip("/"))
        part.whole, part.piece, part.access, part._size, part._content = whole, piece, access_of(whole), size, content
        return part

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        if self.whole is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        status = self.whole.stat()
        changed = {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": getattr(status, "st_ctime_ns", 0)}
        return SimpleNamespace(st_size=self._size, st_mode=stat.S_IFREG, **changed)

    def open(self, mode: str = "r", buffering: int = -1, *text_options: Any, **more: Any) -> IO[Any]:  # type: ignore[override]
        if self.whole is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        stream = io.BytesIO(self._content())
        return stream if "b" in mode else io.TextIOWrapper(stream, *text_options, **more)


def whole_of(path: Path) -> Path:
    return getattr(path, "whole", None) or path
