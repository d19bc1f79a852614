from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import number, print_table, printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.runs import RunsResult


_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def runs(storage: str = "runs", /, *, json: Json = False) -> None:
    """List the runs and searches in a storage, or the trials of a search.

    Args:
        storage: A folder, or an s3:// or gs:// URI.
    """
    run_and_print(lambda: raytrain_jobs.runs(storage), _describe, json)


def _describe(console: Console, result: "RunsResult") -> None:
    rows = [
        {name: row[name] or "-" for name in ("name", "task", "state")}
        | {
            "step": "/".join(str(step) for step in (row["step"], row["total_steps"]) if step is not None),
            "best": "-" if row["best"] is None else f"{row['metric']} {number(row['best'])}",
            "age": next(
                (f"{row['age_seconds'] // size:.0f} {unit}" for unit, size in _UNITS if row["age_seconds"] >= size),
                "now",
            ),
        }
        for row in result.runs
    ]
    print_table(console, rows)
    if not rows:
        console.print(printable(f"There are no runs in {result.storage}."))
