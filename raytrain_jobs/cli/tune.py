from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import named_numbers, number, print_table, printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.tune import TuneResult


def tune(job: str, /, *overrides: str, fresh: bool = False, take_over: bool = False, json: Json = False) -> None:
    """Search the space in a job's tune section, or continue its search.

    Args:
        job: The job file.
        overrides: Changes to the job, as key=value: tune.trials=24.
        fresh: Set an existing search of this name aside, and start again.
        take_over: On object storage, take the search from a driver that is still alive.
    """
    run_and_print(lambda: raytrain_jobs.tune(job, *overrides, fresh=fresh, take_over=take_over), _describe, json)


def _describe(console: Console, result: "TuneResult") -> None:
    metric, best, trials = result.metric, result.best, result.trials
    print_table(
        console,
        [
            {"trial": t["name"], "state": t["state"], "step": t["step"], metric: t["score"]} | t["params"]
            for t in trials
        ],
    )
    gain = f"{metric} {number(best['score'])}, against {number(trials[0]['score'])} for the job as written"
    console.print(printable(f"Best: {best['name']}, with {gain}: {named_numbers(best['params'])}"), style="bold")
    console.print(
        f"The trials took {sum(t['step'] for t in trials):,} of their {sum(t['total_steps'] for t in trials):,} steps."
    )
    console.print(printable(f"Search folder: {result.run}\nBest job: {result.best_job}"))
