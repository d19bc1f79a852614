"""Progress and notices: live on a terminal, as plain lines elsewhere, and with Ray's output in a run's log file."""

import io
import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TextIO, TypeVar

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain_jobs.console.text import PlainConsole, as_table, named_numbers, print_table, printable
from raytrain_jobs.events import Event, Notice, Saved, Started, Stepped, Validated
from raytrain_jobs.run_files import LOG_FILE
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import Search, Trial
from raytrain_jobs.storage.scratch import scratch_folder

T = TypeVar("T")
_SECONDS_BETWEEN_COUNTS = 5
_SECONDS_BETWEEN_LINES = 10
_TRANSIENT: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
_package_log = logging.getLogger("raytrain_jobs")


class FileProgress:
    def __init__(self, console: Console) -> None:
        self._console, self._printed_at = console, time.monotonic()
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def show(self, doing: str, done: int, total: int | None) -> None:
        if done == total:
            self.__exit__()
        elif self._console.is_terminal:
            if self._bar is None:
                columns = (doing, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
                self._bar = Progress(*columns, console=self._console, **_TRANSIENT)
                self._bar.add_task(doing, total=total)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done)
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_COUNTS:
            self._printed_at = time.monotonic()
            self._console.print(f"{doing}: {done:,}" + (f" of {total:,}" if total else ""))


class LiveDisplay:
    """Has a part of the screen that it redraws, if the console is a terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live("Starting...", console=console, **_TRANSIENT)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()


class TrainingDisplay(LiveDisplay):
    _total_steps = 0
    _printed_at = -math.inf

    def show(self, event: Event) -> None:
        match event:
            case Started():
                self._total_steps = event.total_steps
                begins = f"Continuing from step {event.step} of" if event.step else "Training for"
                workers = f"{event.workers} {event.device} worker{'s' * (event.workers > 1)}"
                self._console.print(f"{begins} {event.total_steps} steps on {workers}, in {event.precision}.")
            case Stepped():
                self._show_step(event)
            case Validated():
                best = " (best so far)" if event.is_best else ""
                self._console.print(f"Validation at step {event.step}{best}", style="bold")
                print_table(self._console, event.table)
                self._console.print(named_numbers(event.metrics))
            case Saved():
                self._console.print(f"Saved step {event.step}.", style="dim")
            case Notice():
                self._console.print(event.text, style="yellow")

    def _show_step(self, event: Stepped) -> None:
        position = f"step {event.step}/{self._total_steps}  epoch {event.epoch}"
        eta = f"ETA {timedelta(seconds=round(event.seconds_left))}"
        losses = named_numbers(event.losses)
        speed = f"lr {event.lr:.2e}  {event.samples_per_second:,.1f} samples/s  data wait {event.data_wait:.0%}"
        speed += f"  peak memory {event.peak_memory_bytes / 2**30:.1f} GiB"
        if self._console.is_terminal:
            bar = Table.grid(padding=(0, 2))
            bar.add_row(position, ProgressBar(self._total_steps, event.step, width=30), eta)
            self._live.update(Group(bar, Text(losses), Text(speed, style="dim")))
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES or event.step == self._total_steps:
            self._printed_at = time.monotonic()
            self._console.print(f"{position}  {losses}  {speed}  {eta}")


def counted(items: Iterable[T], doing: str, console: Console, total: int | None = None) -> Iterator[T]:
    total = len(items) if isinstance(items, Sized) else total
    with FileProgress(console) as counting:
        for done, item in enumerate(items, start=1):
            yield item
            counting.show(doing, done, total)


class SearchDisplay(LiveDisplay):
    def __init__(self, console: Console, search: Search) -> None:
        super().__init__(console)
        self._search = search

    def show(self, trial: Trial) -> None:
        search = self._search
        if trial.error:
            self._console.print(f"{trial.name} failed: {trial.error}", style="yellow")
        if self._console.is_terminal:
            newest, best = search.trials[-max(5, self._console.height - 8) :], search.best
            shown = [one for one in search.trials if one is best or one.state == "running" or one in newest]
            self._live.update(as_table(self._console, [search.row(one) for one in shown]))
        elif trial.curve and not trial.error:
            self._console.print(named_numbers(search.row(trial)).removeprefix("trial "))


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console, counting: FileProgress) -> None:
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
    console = PlainConsole(sys.stderr)
    with FileProgress(console) as counting, _handled_by(_ConsoleHandler(console, counting)):
        yield console


@contextmanager
def log_file(run: RunFolder, capture_output: bool) -> Iterator[None]:
    """With `capture_output`, whatever Ray and its workers print goes there too."""
    with ExitStack() as stack:
        if run.is_local:
            path = Path(run.path(LOG_FILE))
            path.parent.mkdir(parents=True, exist_ok=True)
        else:  # an object cannot be appended to
            path = stack.enter_context(scratch_folder()) / "log"
            path.write_bytes(run.read(LOG_FILE) if run.exists(LOG_FILE) else b"")
            stack.callback(_upload, path, run)
        stream = io.TextIOWrapper(_LossyFile(path, "a"), "utf-8", "backslashreplace", line_buffering=True)
        stack.enter_context(stream)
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
