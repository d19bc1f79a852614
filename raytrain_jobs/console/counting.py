"""Progress through a list of files: a bar on a terminal, and elsewhere a line now and then."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 5


class Counting:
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
                self._bar = Progress(
                    *columns, console=self._console, transient=True, redirect_stdout=False, redirect_stderr=False
                )
                self._bar.add_task(doing, total=total)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done)
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self._console.print(f"{doing}: {done:,}" + (f" of {total:,}" if total else ""))
