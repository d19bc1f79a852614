from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import number, printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.demo import DemoResult


def demo(task: str = "segmentation", /, *, out: str = "raytrain-demo", json: Json = False) -> None:
    """Generate a small data set and train it on two Ray workers. Nothing is downloaded.

    Args:
        task: The task to show.
        out: The folder for the data, the job file and the run.
    """
    run_and_print(lambda: raytrain_jobs.demo(task, out=out), _describe, json)


def _describe(console: Console, result: "DemoResult") -> None:
    score, baseline = number(result.metrics[result.headline]), number(result.baseline)
    console.print(f"Validation {result.headline}: {score} (a trivial baseline scores {baseline})", style="bold")
    console.print(printable(f"Job file: {result.job}\nRun folder: {result.run}"))
    if result.previews:
        console.print(printable(f"Picture: {result.previews[0]}"))
