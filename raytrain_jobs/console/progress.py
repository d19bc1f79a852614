"""Draws a run's events: a live bar on a terminal, and plain lines elsewhere."""

import math
import time
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta
from typing import TypeVar

from rich.console import Console, Group
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain_jobs.console.counting import Counting
from raytrain_jobs.console.live import LiveDisplay
from raytrain_jobs.console.tables import named_numbers, print_table, printable
from raytrain_jobs.engine.events import Event, Notice, Saved, Started, Stepped, Validated

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10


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
                print_table(self._console, event.summary.table)
                self._console.print(named_numbers(event.summary.metrics))
            case Saved():
                self._console.print(f"Saved step {event.step}.", style="dim")
            case Notice():
                self._console.print(printable(event.text), style="yellow")

    def _show_step(self, event: Stepped) -> None:
        position = f"step {event.step}/{self._total_steps}  epoch {event.epoch}"
        eta = f"ETA {timedelta(seconds=round(event.seconds_left))}"
        losses = named_numbers(event.losses)
        speed = (
            f"lr {event.lr:.2e}  {event.samples_per_second:,.1f} samples/s  data wait {event.data_wait:.0%}  "
            f"peak memory {event.peak_memory_bytes / 2**30:.1f} GiB"
        )
        if self._console.is_terminal:
            bar = Table.grid(padding=(0, 2))
            bar.add_row(position, ProgressBar(self._total_steps, event.step, width=30), eta)
            self._live.update(Group(bar, Text(losses), Text(speed, style="dim")))
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES or event.step == self._total_steps:
            self._printed_at = time.monotonic()
            self._console.print(f"{position}  {losses}  {speed}  {eta}")


def counted(items: Iterable[T], doing: str, console: Console, total: int | None = None) -> Iterator[T]:
    total = len(items) if isinstance(items, Sized) else total
    with Counting(console) as counting:
        for done, item in enumerate(items, start=1):
            yield item
            counting.show(doing, done, total)
