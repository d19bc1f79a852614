from typing import Self

from rich.console import Console
from rich.live import Live


class LiveDisplay:
    """Has a part of the screen that it redraws, if the console is a terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live("Starting...", console=console, transient=True, redirect_stdout=False, redirect_stderr=False)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()
