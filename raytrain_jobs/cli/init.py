import shlex
from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.init import InitResult


def init(task: str, data: str, /, *overrides: str, out: str = "job.yaml", json: Json = False) -> None:
    """Recognise a data set, and write a job file that trains it.

    Args:
        task: segmentation, counting or rendering.
        data: The data set's folder or URI.
        overrides: Settings for the job, as key=value: data.group_by=prefix.
        out: The job file to write.
    """
    run_and_print(lambda: raytrain_jobs.init(task, data, *overrides, out=out), _describe, json)


def _describe(console: Console, result: "InitResult") -> None:
    job = shlex.quote(str(result.job))
    console.print(printable(f"Wrote {result.job}" + (f", for {result.format} data." if result.format else ".")))
    if result.faults:
        console.print(
            printable(f"The data has {result.faults} faults to mend first: raytrain-jobs check {job}"), style="yellow"
        )
    else:
        console.print(printable(f"Next: raytrain-jobs check {job}, and then raytrain-jobs train {job}"))
