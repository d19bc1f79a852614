"""Object stores as pyarrow file systems that outlast a bad moment."""

import io
import logging
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partialmethod
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from raytrain_jobs.errors import InputError, explained

log = logging.getLogger(__name__)
T = TypeVar("T")
SCHEMES = ("s3://", "gs://")
FIRST_CONTACT_SECONDS = 3.0
"""A store that has never answered is more likely misspelt than down."""
# pyarrow raises OSError for everything, so the refusals are told apart by their text.
_LASTING = re.compile(
    r"ACCESS_DENIED|NO_SUCH_|RESOURCE_NOT_FOUND|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|HTTP status (30|40[0-7])"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|NOT_FOUND"
    r"|[Nn]ot a (directory|regular file)|No such (file|directory)|does not exist"
)
_LONGEST_PAUSE_SECONDS = 5.0


class _Requests:
    """Holds a fork back while another thread is in a store's client, whose locks the child would wait on for ever."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._wait_for_none, after_in_parent=self._go_on, after_in_child=self._reset)

    def _reset(self) -> None:
        self._count, self._changed, self._entry = 0, threading.Condition(), threading.Lock()

    def _wait_for_none(self) -> None:
        self._entry.acquire()
        with self._changed:
            self._changed.wait_for(lambda: not self._count)

    def _go_on(self) -> None:
        self._entry.release()

    def __enter__(self) -> None:
        with self._entry, self._changed:
            self._count += 1

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._count -= 1
            self._changed.notify_all()


_REQUESTS = _Requests()


class Uri(NamedTuple):
    """`gs://anonymous@bucket/a%20b?x=1` is ("gs", "anonymous@", "bucket/a b", "x=1")."""

    scheme: str
    user: str
    path: str
    options: str

    @classmethod
    def parse(cls, uri: str) -> "Uri":
        scheme, _, rest = uri.partition("://")
        path, _, options = rest.partition("?")
        user = "".join(path.partition("/")[0].rpartition("@")[:2])
        if not uri.startswith(SCHEMES):
            raise InputError(f"{scheme}:// is not supported; give a folder, or an s3:// or gs:// URI.")
        if user and (scheme, user) != ("gs", "anonymous@"):
            raise InputError("A URI must not hold credentials; give them in the environment.")
        return cls(scheme, user, str(PurePosixPath(unquote(path.removeprefix(user)))), options)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.user}{quote(self.path)}{'?' * bool(self.options)}{self.options}"


def open_bucket(uri: Uri, retry_seconds: float = FIRST_CONTACT_SECONDS) -> fs.FileSystem:
    """The file system of a URI, whose paths start with the bucket."""
    options = uri.options
    if uri.scheme == "gs" and "retry_limit_seconds=" not in options:
        options += "&retry_limit_seconds=2"  # by default Arrow retries for 15 minutes, silent and deaf to Ctrl-C
    bucket = uri._replace(path=uri.path.partition("/")[0], options=options.strip("&"))
    with explained((OSError, ValueError), f"Cannot open {uri}", "check the URI and your credentials"), _REQUESTS:
        inner, _ = fs.FileSystem.from_uri(str(bucket))
    return fs.PyFileSystem((_RetryingGcs if uri.scheme == "gs" else _Retrying)(inner, retry_seconds))


def with_retries(filesystem: fs.FileSystem, seconds: float) -> fs.FileSystem:
    handler = getattr(filesystem, "handler", None)
    return fs.PyFileSystem(type(handler)(handler.inner, seconds)) if isinstance(handler, _Retrying) else filesystem


def read_range(filesystem: fs.PyFileSystem, path: str, start: int, size: int) -> bytes:
    """For what `open_bucket` gives, whose files are otherwise fetched whole."""
    return filesystem.handler.read_range(path, start, size)


def with_gcs_folders(filesystem: fs.FileSystem) -> fs.FileSystem:
    """For a file system that Ray has opened."""
    is_plain_gcs = filesystem.type_name == "gcs"
    return fs.PyFileSystem(_RetryingGcs(filesystem, FIRST_CONTACT_SECONDS)) if is_plain_gcs else filesystem


class _Upload(io.BytesIO):
    """Is sent whole when it is closed, so that it can be sent again."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._send = send

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._send(content)


class _Retrying(fs.FileSystemHandler):
    """Ray gets this file system too, so its own uploads and its index are retried as well."""

    def __init__(self, inner: fs.FileSystem, retry_seconds: float) -> None:
        self.inner, self._retry_seconds = inner, retry_seconds

    def _retry(self, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
        deadline, pause = time.monotonic() + self._retry_seconds, 0.25
        while True:
            try:
                with _REQUESTS:
                    return call(*arguments, **options)
            except OSError as error:
                if isinstance(error, FileNotFoundError | PermissionError) or _LASTING.search(str(error)):
                    raise
                if time.monotonic() > deadline:
                    raise ConnectionError(" ".join(str(error).split())[:400]) from error
                log.debug("The store failed: %s", error)
            if self._retry_seconds > FIRST_CONTACT_SECONDS:
                log.warning("The object store does not answer; trying again for up to %.0f s.", self._retry_seconds)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Retrying) and self.inner == other.inner

    def get_type_name(self) -> str:
        return self.inner.type_name

    def normalize_path(self, path: str) -> str:
        return self.inner.normalize_path(path)

    def _forward(self, method: str, *arguments: object, **options: object) -> Any:
        return self._retry(getattr(self.inner, method), *arguments, **options)

    get_file_info = get_file_info_selector = partialmethod(_forward, "get_file_info")
    delete_dir = partialmethod(_forward, "delete_dir")
    delete_file = partialmethod(_forward, "delete_file")
    move = partialmethod(_forward, "move")
    copy_file = partialmethod(_forward, "copy_file")

    def create_dir(self, path: str, recursive: bool) -> None:
        self._retry(self.inner.create_dir, path, recursive=recursive)

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        self._retry(self.inner.delete_dir_contents, path, missing_dir_ok=missing_dir_ok)

    def delete_root_dir_contents(self) -> None:
        raise PermissionError("A store is never emptied.")

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.BufferReader(self._retry(self._fetch, path))

    def _fetch(self, path: str) -> pa.Buffer | bytes:
        with self.inner.open_input_file(path) as stream:
            return stream.read_buffer()

    open_input_stream = open_input_file

    def read_range(self, path: str, start: int, size: int) -> bytes:
        def read() -> bytes:  # on Google Cloud Storage, Arrow holds Python's lock for one more request
            with self.inner.open_input_file(path) as stream:
                if stream.closed:  # which is how it tells that this request has failed
                    raise OSError(f"The store does not send {path}")
                return stream.read_at(size, start)

        return self._retry(read)

    def open_output_stream(self, path: str, metadata: dict[str, str] | None) -> pa.NativeFile:
        def send(content: bytes) -> None:
            with self.inner.open_output_stream(path, compression=None) as stream:
                stream.write(content)

        return pa.PythonFile(_Upload(lambda content: self._retry(send, content)), mode="w")

    def open_append_stream(self, path: str, metadata: dict[str, str] | None) -> pa.NativeFile:
        raise OSError(f"{path} is an object, which cannot be appended to.")


class _RetryingGcs(_Retrying):
    """Arrow sees a folder of Google Cloud Storage only if it has a marker object, and most have none."""

    def _below(self, path: str, allow_not_found: bool) -> list[fs.FileInfo]:
        return self.get_file_info(fs.FileSelector(path, allow_not_found, recursive=True))

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        base, found = PurePosixPath(selector.base_dir), {}
        for entry in self._below(selector.base_dir, selector.allow_not_found):
            path = PurePosixPath(entry.path)
            found[path] = entry
            for folder in path.parents[: len(path.parts) - len(base.parts) - 1]:
                found.setdefault(folder, fs.FileInfo(str(folder), fs.FileType.Directory))
        return [entry for path, entry in found.items() if selector.recursive or path.parent == base]

    def _fetch(self, path: str) -> pa.Buffer | bytes:
        # As a file, it would be fetched with Python's lock held, which stops the lease's renewal and the heartbeat.
        with self.inner.open_input_stream(path, compression=None) as stream:
            return stream.read()

    def create_dir(self, path: str, recursive: bool) -> None:
        """Markers would only cost requests, and the right to look at the bucket's settings."""

    def delete_dir(self, path: str) -> None:
        for entry in self._below(path, allow_not_found=True):
            if entry.is_file:
                self.delete_file(entry.path)
        if self.get_file_info(path).type == fs.FileType.Directory:  # it has markers
            with suppress(FileNotFoundError):  # but perhaps none of its own
                super().delete_dir(path)
