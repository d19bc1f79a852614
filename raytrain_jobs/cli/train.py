from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import named_numbers, printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.train import TrainResult


def train(job: str, /, *overrides: str, fresh: bool = False, take_over: bool = False, json: Json = False) -> None:
    """Train a job, or continue its run.

    Args:
        job: The job file.
        overrides: Changes to the job, as key=value: train.epochs=10 run.workers=2.
        fresh: Set an existing run of this name aside, and start again.
        take_over: On object storage, take the run from a driver that is still alive.
    """
    run_and_print(lambda: raytrain_jobs.train(job, *overrides, fresh=fresh, take_over=take_over), _describe, json)


def _describe(console: Console, result: "TrainResult") -> None:
    console.print(f"Finished at step {result.step}: {named_numbers(result.metrics)}")
    if result.skipped_steps:
        console.print(f"{result.skipped_steps} steps were skipped for a non-finite loss or gradient.", style="yellow")
    if result.best_step not in (None, result.step):
        console.print(f"Best at step {result.best_step}: {named_numbers(result.best_metrics)}")
    console.print(printable(f"Run folder: {result.run}\nReport: {result.report}"))
    if result.previews:
        console.print(printable(f"Picture: {result.previews[0]}"))
