import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import printable


def report(*runs: str, out: str = "report.html", json: Json = False) -> None:
    """Write one self-contained HTML page about a run, or a comparison of several.

    Args:
        runs: Run folders, or a search's folder for all its trials.
        out: The page to write.
    """
    run_and_print(
        lambda: raytrain_jobs.report(*runs, out=out),
        lambda console, result: console.print(printable(f"Wrote {result.out}")),
        json,
    )
