"""Draws a search: a live table of trials on a terminal, and plain lines elsewhere."""

from rich.console import Console

from raytrain_jobs.console.live import LiveDisplay
from raytrain_jobs.console.tables import as_table, named_numbers, printable
from raytrain_jobs.storage.search import Search, Trial


class SearchDisplay(LiveDisplay):
    def __init__(self, console: Console, search: Search) -> None:
        super().__init__(console)
        self._search = search

    def show(self, trial: Trial) -> None:
        search = self._search
        if trial.error:
            self._console.print(printable(f"{trial.name} failed: {trial.error}"), style="yellow")
        if self._console.is_terminal:
            room, best = max(5, self._console.height - 8), search.best
            shown = [
                one for one in search.trials if one is best or one.state == "running" or one in search.trials[-room:]
            ]
            self._live.update(as_table(self._console, [search.row(one) for one in shown]))
        elif trial.curve and not trial.error:
            self._console.print(named_numbers(search.row(trial)).removeprefix("trial "))
