"""Bytes by key in a memory file, which the processes of a node fill and read together.

The file has no name, so it takes nothing from /dev/shm and goes with the last process, however that ends.
"""

import fcntl
import mmap
import os
import resource
import struct
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

_HEADER = struct.Struct("Q?")  # where the entries end, and whether one has been turned away
_ENTRY = struct.Struct("QQ")  # the key's length and the number of parts; the parts' lengths follow
_ALIGNMENT = 64
_APPEND_LOCK = 0


class Address(NamedTuple):
    path: str
    name: str
    """Unique, since on another node the path is that of some other file."""


class SharedStore:
    """Entries are only ever appended. Each process keeps an index of those that it has seen."""

    def __init__(self, descriptor: int, name: str) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._name = descriptor, name
        self._memory = memoryview(mmap.mmap(descriptor, 0))
        self._index: dict[bytes, list[memoryview]] = {}
        self._indexed_to = _ALIGNMENT

    @classmethod
    def create(cls, size: int) -> Self:
        """Memory is taken as entries come, up to `size` bytes, the machine's memory or `ulimit -f`."""
        size = min(_ALIGNMENT + size, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        if (most := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            size = min(size, most)
        name = f"raytrain-jobs-{uuid.uuid4().hex}"
        on_linux = hasattr(os, "memfd_create")
        with os.fdopen(os.memfd_create(name), "r+b") if on_linux else tempfile.TemporaryFile() as file:
            file.write(_HEADER.pack(_ALIGNMENT, False))
            file.truncate(size)
            return cls(os.dup(file.fileno()), name)

    @property
    def address(self) -> Address:
        return Address(f"/proc/{os.getpid()}/fd/{self._descriptor}", self._name)

    @classmethod
    def open(cls, address: Address) -> Self | None:
        """None unless its process runs on this node, on Linux."""
        with suppress(OSError):
            if address.name in str(Path(address.path).readlink()):
                return cls(os.open(address.path, os.O_RDWR), address.name)
        return None

    @property
    def has_overflowed(self) -> bool:
        return _HEADER.unpack_from(self._memory)[1]

    @contextmanager
    def _locked(self, place: int) -> Iterator[None]:
        """The kernel frees this lock when its holder is killed."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, place)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, place)

    @contextmanager
    def claim(self, key: bytes) -> Iterator[list[memoryview] | None]:
        """Gives the entry's parts. If there are none yet, other processes wait while this one makes and adds them."""
        with self._locked(_APPEND_LOCK + 1 + zlib.crc32(key)):
            yield self._index[key] if key in self else None

    def __contains__(self, key: bytes) -> bool:
        with self._locked(_APPEND_LOCK):
            end, _ = _HEADER.unpack_from(self._memory)
        self._index_up_to(end)
        return key in self._index

    def add(self, key: bytes, parts: Sequence[memoryview]) -> list[memoryview] | None:
        """Returns the stored parts, or None if they do not fit."""
        lengths = [part.nbytes for part in parts]
        head = _ENTRY.pack(len(key), len(parts)) + struct.pack(f"{len(parts)}Q", *lengths) + key
        with self._locked(_APPEND_LOCK):
            end, has_overflowed = _HEADER.unpack_from(self._memory)
            if end + sum(map(_aligned, [len(head), *lengths])) > len(self._memory):
                _HEADER.pack_into(self._memory, 0, end, True)
                return None
            for part in (memoryview(head), *parts):
                self._memory[end : end + len(part)] = part
                end += _aligned(len(part))
            _HEADER.pack_into(self._memory, 0, end, has_overflowed)  # last, so that half an entry is never seen
        self._index_up_to(end)
        return self._index[key]

    def _index_up_to(self, end: int) -> None:
        while self._indexed_to < end:
            key_length, count = _ENTRY.unpack_from(self._memory, self._indexed_to)
            lengths = struct.unpack_from(f"{count}Q", self._memory, self._indexed_to + _ENTRY.size)
            head = self._next(_ENTRY.size + 8 * count + key_length)
            self._index[bytes(head[-key_length:])] = [self._next(length) for length in lengths]

    def _next(self, length: int) -> memoryview:
        start, self._indexed_to = self._indexed_to, self._indexed_to + _aligned(length)
        return self._memory[start : start + length]


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT
