"""A run folder on any pyarrow file system. Files appear whole or not at all."""

import csv
import io
import json
import os
import re
import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs
from pydantic import TypeAdapter

from raytrain_jobs.errors import InputError
from raytrain_jobs.run_files import EVAL, SEARCH_FILE, STATUS_FILE, TRIALS
from raytrain_jobs.storage.buckets import Uri, open_bucket, with_retries


def unique_stamp() -> str:
    """A name that sorts by time and does not repeat."""
    return datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")


def cut_to_bytes(text: str, most: int) -> str:
    """File systems limit a name in bytes, of which a Chinese character takes three."""
    return text.encode(errors="backslashreplace")[:most].decode(errors="ignore")


def write_whole(path: Path, content: bytes) -> None:
    """A local file that a kill, a full disk or a power cut leaves either as it was or complete."""
    partial = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):08x}.partial")  # the name itself may be too long
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _entry(path: Path) -> Path:
    """The same for any way to one entry of a folder, which may itself be a link."""
    return Path(os.path.realpath(path.parent), path.name)


@dataclass(frozen=True)
class RunFolder:
    """A folder on a disk or in a bucket, with the same methods for both."""

    root: str
    filesystem: fs.FileSystem = field(default_factory=fs.LocalFileSystem)
    uri: Uri | None = None
    """How to write a path of this file system as a URI, which pyarrow does not remember."""

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "RunFolder":
        if "://" in str(location):
            uri = Uri.parse(str(location))
            return cls(uri.path, open_bucket(uri), uri)
        root = os.path.abspath(os.path.expanduser(location))  # noqa: PTH100, PTH111 (these never raise)
        if re.search(r"[\0\ud800-\udfff]", root):
            raise InputError(f"{root} is a path that is not UTF-8 text, which pyarrow cannot open; rename it.")
        return cls(root)

    def with_retries(self, seconds: float) -> "RunFolder":
        """The same folder, on which transient errors of an object store are retried for this long."""
        return replace(self, filesystem=with_retries(self.filesystem, seconds))

    @property
    def location(self) -> Path | str:
        """What `at` takes, and users are shown."""
        return str(self.uri._replace(path=self.root)) if self.uri else Path(self.root)

    def child(self, name: str) -> "RunFolder":
        return replace(self, root=self.path(name))

    def split(self) -> tuple["RunFolder", str]:
        """The folder that holds this one, and this one's name."""
        path = PurePosixPath(self.root)
        return replace(self, root=str(path.parent)), path.name

    @property
    def title(self) -> str:
        """Its name, for people. A trial's begins with its search's."""
        path = PurePosixPath(self.root)
        return f"{path.parent.parent.name}/{path.name}" if path.parent.name == TRIALS else path.name

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def is_run(self) -> bool:
        return self.is_file(STATUS_FILE)

    @property
    def is_search(self) -> bool:
        return self.is_file(SEARCH_FILE)

    def holds(self, other: "RunFolder") -> bool:
        """Whether renaming this folder would take `other` along, or break a link on the way to it."""
        if self.is_local and other.is_local:
            ways = (Path(other.root), Path(os.path.realpath(other.root)))
            return _entry(Path(self.root)) in {_entry(step) for way in ways for step in (way, *way.parents)}
        is_same_store = self.filesystem.type_name == other.filesystem.type_name
        return is_same_store and PurePosixPath(other.root).is_relative_to(self.root)

    def path(self, name: str) -> str:
        return str(PurePosixPath(self.root, name))

    def exists(self, name: str) -> bool:
        return self.filesystem.get_file_info(self.path(name)).type != fs.FileType.NotFound

    def is_file(self, name: str) -> bool:
        return self.filesystem.get_file_info(self.path(name)).is_file

    def changed_at(self, name: str) -> datetime:
        return self.filesystem.get_file_info(self.path(name)).mtime

    def list(self, name: str = "") -> list[str]:
        """What a sub-folder holds, without hidden files, as sorted paths from the run folder."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path(name), allow_not_found=True))
        visible = (entry.base_name for entry in entries if not entry.base_name.startswith("."))
        return sorted(str(PurePosixPath(name, base_name)) for base_name in visible)

    def read(self, name: str) -> bytes:
        with self.filesystem.open_input_file(self.path(name)) as stream:
            return stream.read()

    def read_json(self, name: str, shape: Any = Any) -> Any:
        """`shape` is the type that the content must have."""
        try:
            return TypeAdapter(shape).validate_python(json.loads(self.read(name)))
        except (ValueError, FileNotFoundError) as error:
            fix = "restore it, or start again with --fresh"
            raise InputError(f"{self.path(name)} is missing or damaged; {fix}.") from error

    def write(self, name: str, content: bytes) -> None:
        target = Path(self.path(name))
        if self.is_local:
            write_whole(target, content)
            return
        self._make_parent(name)
        # Object stores show a file only when its upload is complete.
        with self.filesystem.open_output_stream(str(target), compression=None) as stream:
            stream.write(content)

    def _make_parent(self, name: str) -> None:
        if not self.filesystem.type_name.endswith(("s3", "gcs")):  # which need no folders
            self.filesystem.create_dir(str(PurePosixPath(self.path(name)).parent))

    def remove_partial_files(self) -> None:
        """Those of writers that were killed. Only for the holder of the run's lock, which `eval` does not take."""
        for path in Path(self.root).rglob(".????????.partial") if self.is_local else ():
            if not path.is_relative_to(self.path(EVAL)):
                path.unlink(missing_ok=True)

    def sync(self) -> None:
        """Makes the files that someone else wrote here survive a power cut."""
        for name in self.list() if self.is_local else ():
            with Path(self.path(name)).open("rb") as stream:
                os.fsync(stream.fileno())

    def write_json(self, name: str, values: object) -> None:
        self.write(name, json.dumps(values, indent=2).encode() + b"\n")

    def delete(self, name: str) -> None:
        kind = self.filesystem.get_file_info(self.path(name)).type
        if kind == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path(name))
        elif kind == fs.FileType.File:
            self.filesystem.delete_file(self.path(name))

    def move(self, name: str, target: str, last: Container[str] = ()) -> None:
        """Object stores cannot rename, so all is copied, and deleted only once the copies are seen.

        Files named in `last` are copied and deleted after the others, so that half a copy never passes for a run.
        """
        if self.is_local:
            if self.exists(name):
                self._make_parent(target)
                self.filesystem.move(self.path(name), self.path(target))
            return
        source, copy = self.child(name), self.child(target)
        sizes = source.file_sizes()
        files = sorted(sizes, key=lambda file: file in last)
        for file in files:
            copy._make_parent(file)
            self.filesystem.copy_file(source.path(file), copy.path(file))
        for file, _ in sizes.items() - copy.file_sizes().items():
            raise OSError(f"{copy.path(file)} is not a whole copy of {source.path(file)}, so nothing is deleted")
        for file in files:
            self.filesystem.delete_file(source.path(file))
        if not source.file_sizes():
            source.delete("")  # the markers of its folders

    def file_sizes(self) -> dict[str, int]:
        """Of all files below, hidden ones too, by their path from here."""
        top = self.filesystem.get_file_info(self.root)
        below = fs.FileSelector(self.root, allow_not_found=True, recursive=True)
        entries = [top] if top.is_file else self.filesystem.get_file_info(below)
        return {str(PurePosixPath(one.path).relative_to(self.root)): one.size for one in entries if one.is_file}


def csv_bytes(rows: Sequence[Mapping[str, object]]) -> bytes:
    """A CSV file that is safe to open in a spreadsheet."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_cell, columns))
    writer.writerows([as_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_cell(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
