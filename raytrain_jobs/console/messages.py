"""Routes the package's log: notices to the console, and everything, with Ray's chatter, to a file."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from raytrain_jobs.console.tables import plain_console, printable

_package_log = logging.getLogger("raytrain_jobs")


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console = console
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if text not in self._said:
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
    with _handled_by(_ConsoleHandler(console)):
        yield console


@contextmanager
def log_file(path: Path, capture_output: bool) -> Iterator[None]:
    """With `capture_output`, whatever Ray and its workers print goes there too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        file = _LossyFile(path, "a")
        stream = stack.enter_context(io.TextIOWrapper(file, "utf-8", "backslashreplace", line_buffering=True))
        handler = logging.StreamHandler(stream)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        stack.enter_context(_handled_by(handler))
        if capture_output:
            stack.enter_context(redirect_stdout(stream))
            stack.enter_context(redirect_stderr(stream))
        yield
