from typing import TYPE_CHECKING

from rich.console import Console

import raytrain_jobs
from raytrain_jobs.cli.output import Json, run_and_print
from raytrain_jobs.console.tables import printable

if TYPE_CHECKING:
    from raytrain_jobs.commands.predict import PredictResult


def predict(run: str, input: str, /, *overrides: str, out: str, weights: str = "best", json: Json = False) -> None:
    """Write a run's predictions for new input.

    Args:
        run: The run folder.
        input: An image, or a folder of images.
        overrides: How inference runs, as key=value: model.window=512.
        out: The folder to write into.
        weights: best or last.
    """
    run_and_print(lambda: raytrain_jobs.predict(run, input, *overrides, out=out, weights=weights), _describe, json)


def _describe(console: Console, result: "PredictResult") -> None:
    written = result.files[0] if len(result.files) == 1 else f"{len(result.files)} files into {result.out}"
    console.print(printable(f"Wrote {written}"))
