import sys
from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import print_table, printable
from raytrain_jobs.errors import InputError

if TYPE_CHECKING:
    from raytrain_jobs.commands.check import CheckResult


def check(job: str, /, *overrides: str, out: str | None = None, json: Json = False) -> None:
    """List every fault in a job's data, summarise its labels, and draw a sheet of samples.

    Args:
        job: The job file.
        overrides: Changes to the job, as key=value.
        out: Where the sheet goes; by default NAME-samples.png in run.storage.
    """
    if run_and_print(lambda: raytrain_jobs.check(job, *overrides, out=out), _describe, json).faults:
        sys.exit(InputError.exit_code)


def _describe(console: Console, result: "CheckResult") -> None:
    print_table(console, result.statistics)
    for warning in result.warnings:
        console.print(printable(f"Warning: {warning.file}: {warning.message}"), style="yellow")
    for fault in result.faults:
        console.print(printable(f"Fault: {fault.message}"), style="red")
    console.print(f"{len(result.faults)} faults and {len(result.warnings)} warnings.", style="bold")
    if result.sheet:
        console.print(printable(f"Samples: {result.sheet}"))
