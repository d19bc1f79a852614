"""Scores as text. Names come from users' files, so nothing here is read as markup."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class PlainConsole(Console):
    """It prints text as it is, but for control characters."""

    def __init__(self, stream: TextIO) -> None:
        width = None if stream.isatty() else 200
        super().__init__(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True, width=width)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def printable(text: str) -> str:
    """Without the control characters that a file name could use to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.4g}"
    return "-" if value is None else printable(str(value))


def named_numbers(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def print_table(console: Console, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        console.print(as_table(console, rows))


def as_table(console: Console, rows: Sequence[Mapping[str, object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for column in columns:
        is_text = isinstance(rows[0].get(column), str)
        table.add_column(printable(column), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(number(row.get(column)) for column in columns))
    return table
