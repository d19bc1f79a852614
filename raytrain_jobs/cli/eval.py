from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import named_numbers, print_table, printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.eval import EvalResult


def eval(
    run: str,
    /,
    *overrides: str,
    split: str = "val",
    weights: str = "best",
    refuse_code: bool = False,
    json: Json = False,
) -> None:
    """Score a run's weights, and write a score for each sample.

    Args:
        run: A run folder, or a search's for its best trial.
        overrides: Where the data is and how inference runs, as key=value: data.root=other.
        split: train, val, test or all.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    run_and_print(
        lambda: raytrain_jobs.eval(run, *overrides, split=split, weights=weights, refuse_code=refuse_code),
        _describe,
        json,
    )


def _describe(console: Console, result: "EvalResult") -> None:
    print_table(console, result.table)
    console.print("Worst samples:")
    print_table(console, result.worst)
    console.print(f"Step {result.step} on {result.samples} {result.split} samples:")
    console.print(named_numbers(result.metrics), style="bold")
    console.print(printable(f"Scores by sample, with pictures beside them: {result.scores_file}"))
