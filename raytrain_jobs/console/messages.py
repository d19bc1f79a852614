"""Routes the package's log: notices to the console, and everything, with Ray's chatter, to a file."""

import io
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console

from raytrain_jobs.console.counting import Counting
from raytrain_jobs.console.tables import plain_console, printable
from raytrain_jobs.storage.folder import RunFolder

LOG_FILE = "logs/train.log"
_package_log = logging.getLogger("raytrain_jobs")


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console, counting: Counting) -> None:
        super().__init__()
        self._console, self._counting = console, counting
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if progress := getattr(record, "progress", None):
            self._counting.show(text, *progress)
        elif record.levelno >= logging.INFO and text not in self._said:
            self._said.add(text)
            self._console.print(text, style="yellow" if record.levelno >= logging.WARNING else None)


class _LossyFile(io.FileIO):
    def write(self, content: Any, /) -> int:
        """A full disk costs log lines, and must not hide the error that reports it."""
        with suppress(OSError):
            super().write(content)
        return len(content)


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    level, propagate = _package_log.level, _package_log.propagate
    _package_log.setLevel(logging.DEBUG)
    _package_log.propagate = False
    _package_log.addHandler(handler)
    try:
        yield
    finally:
        _package_log.removeHandler(handler)
        _package_log.setLevel(level)
        _package_log.propagate = propagate


@contextmanager
def progress_console() -> Iterator[Console]:
    """Standard error, which also gets the package's notices."""
    console = plain_console(sys.stderr)
    with Counting(console) as counting, _handled_by(_ConsoleHandler(console, counting)):
        yield console


@contextmanager
def log_file(run: RunFolder, capture_output: bool) -> Iterator[None]:
    """With `capture_output`, whatever Ray and its workers print goes there too."""
    with ExitStack() as stack:
        if run.is_local:
            path = Path(run.path(LOG_FILE))
            path.parent.mkdir(parents=True, exist_ok=True)
        else:  # an object cannot be appended to
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            path.write_bytes(run.read(LOG_FILE) if run.exists(LOG_FILE) else b"")
            stack.callback(_upload, path, run)
        stream = stack.enter_context(
            io.TextIOWrapper(_LossyFile(path, "a"), "utf-8", "backslashreplace", line_buffering=True)
        )
        handler = logging.StreamHandler(stream)
        handler.addFilter(lambda record: not hasattr(record, "progress"))
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        stack.enter_context(_handled_by(handler))
        if capture_output:
            stack.enter_context(_output_to(stream))
        yield


def _upload(path: Path, run: RunFolder) -> None:
    with suppress(OSError):
        run.write(LOG_FILE, path.read_bytes())


@contextmanager
def _output_to(stream: TextIO) -> Iterator[None]:
    with redirect_stdout(stream), redirect_stderr(stream):
        yield


def quietly() -> AbstractContextManager[None]:
    """Drops what Ray prints while no run's log file is open."""
    return _output_to(io.StringIO())
