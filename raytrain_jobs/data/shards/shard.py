"""What all shards share: a file of samples in blocks, each sample with an image and its labels."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, Generic, NamedTuple, TypeVar

from raytrain_jobs.data.cache import Piece
from raytrain_jobs.data.parts import Part
from raytrain_jobs.errors import InputError

R = TypeVar("R")


@dataclass(frozen=True)
class Labels(Generic[R]):
    """What a task looks for beside each image."""

    kind: str
    """`mask` is a picture, and any other kind is numbers."""
    names: tuple[str, ...]
    """Of columns, and the words of extensions."""
    record: Callable[[str, Path, Path, Any], R]
    """From a name, the image, the label's file, and what `read` has made of that."""
    read: Callable[[Path], Any] = lambda file: None
    """Its result is stored as JSON."""


class Member(NamedTuple):
    name: str
    offset: int
    """In its block."""
    size: int


Row = Sequence[Member] | str
"""The image and the label, or what is wrong with the sample."""


@dataclass(frozen=True, eq=False)
class Shard(ABC):
    path: Path
    name: str
    """Its samples are NAME/000000 and so on."""
    blocks: Sequence[Sequence[int]]
    """Of each: its rows, its size in bytes, and whatever else its kind needs."""
    labels: Labels
    columns: Sequence[str] | None

    @classmethod
    @abstractmethod
    def index(cls, path: Path, labels: Labels, columns: Sequence[str] | None) -> dict[str, Any]:
        """As JSON: its `blocks`, the `columns` to read if it has any, what is `passed_over`, and such `folders`."""

    @abstractmethod
    def piece(self, block: int) -> Piece | None:
        """None for a block that is read where it lies."""

    @abstractmethod
    def open_block(self, block: int) -> IO[bytes]:
        """Positioned at its start."""

    @abstractmethod
    def read_rows(self, block: int) -> list[Row]: ...

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each block, and the number of rows."""
        return [0, *accumulate(block[0] for block in self.blocks)]

    def block_of(self, row: int) -> int:
        return bisect_right(self.starts, row) - 1

    def sample_name(self, row: int) -> str:
        return f"{self.name}/{row:06d}"

    def row(self, row: int) -> Row:
        return _rows(self, block := self.block_of(row))[row - self.starts[block]]

    def parts(self, row: int, members: Row) -> tuple[Part, Part]:
        if isinstance(members, str):
            raise InputError(members)
        piece = self.piece(block := self.block_of(row))
        image, label = (
            Part.of(self.path, name, size, partial(self._read, block, offset, size), piece)
            for name, offset, size in members
        )
        image.block, image.sample = block, self.sample_name(row)
        return image, label

    def _read(self, block: int, offset: int, size: int) -> bytes:
        with self.open_block(block) as stream:
            stream.seek(stream.tell() + offset)
            return stream.read(size)


@lru_cache(1024)
def _rows(shard: Shard, block: int) -> list[Row]:
    return shard.read_rows(block)
