from pathlib import Path

import raytrain_jobs
from raytrain_jobs.cli.output import Json, describe_files, run_and_print


def predict(
    run: str,
    input: str | None = None,
    /,
    *overrides: str,
    out: str,
    orbit: bool = False,
    weights: str = "best",
    json: Json = False,
) -> None:
    """Write a run's predictions for new input.

    Args:
        run: The run folder.
        input: An image or a folder of images; for rendering, a transforms JSON.
        overrides: How inference runs, as key=value: model.window=512.
        out: The folder to write into.
        orbit: For rendering, write a turntable animation. It needs no input.
        weights: best or last.
    """
    if orbit and input and "=" in input and not Path(input).exists():
        overrides = (input, *overrides)
        input = None
    run_and_print(
        lambda: raytrain_jobs.predict(run, input, *overrides, out=out, orbit=orbit, weights=weights),
        describe_files,
        json,
    )
