"""Scores as text. Names come from users' files, so nothing here is read as markup."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table


def plain_console(stream: TextIO) -> Console:
    width = None if stream.isatty() else 200
    return Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True, width=width)


def printable(text: str) -> str:
    """Without the control characters that a file name could use to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.4g}"
    return "-" if value is None else printable(str(value))


def named_numbers(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def print_table(console: Console, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        console.print(as_table(console, rows))


def as_table(console: Console, rows: Sequence[Mapping[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for column in columns:
        table.add_column(
            printable(column), justify="left" if isinstance(rows[0].get(column), str) else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(number(row.get(column)) for column in columns))
    return table
