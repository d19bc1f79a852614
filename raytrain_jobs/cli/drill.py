import sys
from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import printable
from raytrain_jobs.errors import name_some

if TYPE_CHECKING:
    from raytrain_jobs.commands.drill import DrillResult


def drill(job: str, /, *overrides: str, json: Json = False) -> None:
    """Kill and resize a short exact run of a job, and compare it with an unbroken one.

    Args:
        job: The job file.
        overrides: Changes to the job, as key=value; train.steps=200 makes a longer drill.
    """
    if not run_and_print(lambda: raytrain_jobs.drill(job, *overrides), _describe, json).identical:
        sys.exit(1)


def _describe(console: Console, result: "DrillResult") -> None:
    before, after = result.workers
    console.print(f"{result.steps} steps, two kills, and run.workers changed from {before} to {after}.")
    console.print(f"Recovery from the first kill took {result.recovery_seconds} s.")
    if result.identical:
        console.print("The weights are identical.", style="bold green")
        return
    console.print(printable(f"The weights differ: {name_some(result.differing)}."), style="bold red")
    console.print(
        "Look for random numbers that come from no global generator of torch, NumPy or Python, for state "
        "outside the model's state_dict, and for GPU operations without a deterministic kernel."
    )
    console.print(printable(f"The two runs: {result.runs[0]} and {result.runs[1]}"))
