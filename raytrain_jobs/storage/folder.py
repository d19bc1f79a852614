"""A run folder on any pyarrow file system. Files appear whole or not at all."""

import json
import os
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from pyarrow import fs

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.buckets import open_bucket, with_patience


def unique_stamp() -> str:
    """A name that sorts by time and does not repeat."""
    return datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")


@dataclass(frozen=True)
class RunFolder:
    root: str
    filesystem: fs.FileSystem = field(default_factory=fs.LocalFileSystem)
    uri_template: str | None = None
    """How to write a path of this file system as a URI, which pyarrow does not remember."""

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "RunFolder":
        if "://" not in str(location):
            return cls(os.path.normpath(Path(location).expanduser().absolute()))
        scheme, _, rest = str(location).partition("://")
        path, mark, options = rest.partition("?")
        return cls(str(PurePosixPath(unquote(path))), open_bucket(str(location)), f"{scheme}://{{path}}{mark}{options}")

    def patient(self, seconds: float) -> "RunFolder":
        """The same folder, on which passing errors of an object store are retried for this long."""
        return replace(self, filesystem=with_patience(self.filesystem, seconds))

    @property
    def location(self) -> Path | str:
        """What `at` takes, and users are shown."""
        return self.uri_template.replace("{path}", quote(self.root), 1) if self.uri_template else Path(self.root)

    def child(self, name: str) -> "RunFolder":
        return replace(self, root=self.path(name))

    def split(self) -> tuple["RunFolder", str]:
        """The folder that holds this one, and this one's name."""
        path = PurePosixPath(self.root)
        return replace(self, root=str(path.parent)), path.name

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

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

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except (ValueError, FileNotFoundError) as error:
            raise InputError(
                f"{self.path(name)} is missing or damaged; restore it, or start again with --fresh."
            ) from error

    def write(self, name: str, content: bytes) -> None:
        target = Path(self.path(name))
        if not self.filesystem.type_name.endswith(("s3", "gcs")):
            self.filesystem.create_dir(str(target.parent))
        if not self.is_local:  # object stores show a file only when its upload is complete
            with self.filesystem.open_output_stream(str(target)) as stream:
                stream.write(content)
            return
        partial = target.with_name(f".{target.name}.partial")
        try:
            with partial.open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def sync(self) -> None:
        """Makes the files that someone else wrote here survive a power cut."""
        for name in self.list() if self.is_local else ():
            with Path(self.path(name)).open("rb") as stream:
                os.fsync(stream.fileno())

    def write_json(self, name: str, values: Any) -> None:
        self.write(name, json.dumps(values, indent=2).encode() + b"\n")

    def delete(self, name: str) -> None:
        kind = self.filesystem.get_file_info(self.path(name)).type
        if kind == fs.FileType.Directory:
            self.filesystem.delete_dir(self.path(name))
        elif kind == fs.FileType.File:
            self.filesystem.delete_file(self.path(name))

    def move(self, name: str, target: str) -> None:
        if self.is_file(name) or (self.is_local and self.exists(name)):
            self.filesystem.create_dir(self.path(str(PurePosixPath(target).parent)))
            self.filesystem.move(self.path(name), self.path(target))
            return
        for child in self.list(name):  # object stores cannot rename a folder
            self.move(child, f"{target}/{PurePosixPath(child).name}")
        self.delete(name)
