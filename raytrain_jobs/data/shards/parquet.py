"""Parquet files, as Hugging Face stores data sets. A block is a row group, which is decoded into the cache."""

import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_jobs.data.cache import Piece
from raytrain_jobs.data.paths import access_of, open_in_place, version_of
from raytrain_jobs.data.shards.shard import Labels, Member, Row, Shard
from raytrain_jobs.errors import InputError

_IMAGE_COLUMNS = ("image", "pixel_values", "img")


class ParquetShard(Shard):
    """A decoded block starts with the size of each cell, and the cells follow."""

    @classmethod
    def index(cls, path: Path, labels: Labels, columns: Sequence[str] | None) -> dict[str, Any]:
        with _opened(path) as file:
            groups, schema = map(file.metadata.row_group, range(file.num_row_groups)), file.schema_arrow
            blocks = [[group.num_rows, group.total_byte_size] for group in groups]
        columns = _columns(schema, path, labels, columns)
        return {"blocks": blocks, "columns": columns, "passed_over": [n for n in schema.names if n not in columns]}

    def piece(self, block: int) -> Piece:
        identity, limit = (*version_of(self.path), block, *(self.columns or ())), access_of(self.path).cache_mb
        return Piece("decoded", identity, self.blocks[block][1], partial(self._decoded, block), limit)

    def open_block(self, block: int) -> IO[bytes]:
        return self.piece(block).open()

    def _decoded(self, block: int) -> bytes:
        columns, cells = cast(list[str], self.columns), list[bytes]()
        with _opened(self.path) as file:
            for batch in file.iter_batches(32, [block], columns, use_threads=False):  # a fork has no thread pool
                cells += (_as_bytes(row[column]) for row in batch.to_pylist() for column in columns)
        return b"".join([struct.pack(f"<{len(cells)}Q", *map(len, cells)), *cells])

    def read_rows(self, block: int) -> list[Row]:
        count, rows = self.blocks[block][0], list[Row]()
        with self.open_block(block) as stream:
            table = stream.read(offset := 16 * count)
        label_name = "mask" if self.labels.kind == "mask" else f"{self.labels.kind}.json"
        for number, sizes in enumerate(struct.iter_unpack("<QQ", table), self.starts[block]):
            image = Member(f"row-{number}-image", offset, sizes[0])
            label = Member(f"row-{number}-{label_name}", offset + sizes[0], sizes[1])
            empty = [column for column, size in zip(self.columns or (), sizes, strict=True) if not size]
            fix = "embed the files, or drop the row"
            rows.append(f"{self.path}, row {number}, has no bytes in {empty[0]}; {fix}." if empty else (image, label))
            offset += sum(sizes)
        return rows


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with open_in_place(path) as stream:
            yield pq.ParquetFile(stream, pre_buffer=False)
    except ConnectionError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({error}); download or export it again.") from error


def _as_bytes(cell: Any) -> bytes:
    if isinstance(cell, list):
        return json.dumps(cell, default=str).encode()
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0 and _holds_files(kind.field("bytes").type)
    return kind in (pa.binary(), pa.large_binary())


def _holds_lists(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _columns(schema: pa.Schema, path: Path, labels: Labels, chosen: Sequence[str] | None) -> list[str]:
    holds_labels = _holds_files if labels.kind == "mask" else _holds_lists
    pictures = {field.name.lower(): field.name for field in schema if _holds_files(field.type)}
    wanted = [chosen[0].lower()] if chosen else _IMAGE_COLUMNS
    image = next((pictures[name] for name in wanted if name in pictures), None)
    others = {field.name.lower(): field.name for field in schema if holds_labels(field.type) and field.name != image}
    named = [others[name] for name in ([chosen[1].lower()] if chosen else labels.names) if name in others]
    found = named or (list(others.values()) if labels.kind == "mask" and not chosen else [])
    if image is None or len(found) != 1:
        needs = "pictures in one `image` and one `mask`" if labels.kind == "mask" else "an `image` and `points`"
        problem = f"{path} has the columns {', '.join(schema.names)}; it needs {needs}"
        raise InputError(f"{problem}, or name two such columns in data.columns.")
    return [image, found[0]]
