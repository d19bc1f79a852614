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
    probabilities: bool = False,
    workers: int = 0,
    weights: str = "best",
    refuse_code: bool = False,
    json: Json = False,
) -> None:
    """Write a run's predictions for new input.

    Args:
        run: A run folder, a search's folder or a weights file.
        input: An image or a folder of images, as a path or URI; for rendering, a transforms JSON.
        overrides: How inference runs, as key=value: model.window=512.
        out: The folder to write into.
        orbit: For rendering, write a turntable animation. It needs no input.
        probabilities: For segmentation, also write each class's probabilities.
        workers: Spread the images over this many Ray workers; 0 predicts in this process.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    if orbit and input and "=" in input and not Path(input).exists():
        overrides = (input, *overrides)
        input = None
    run_and_print(
        lambda: raytrain_jobs.predict(
            run,
            input,
            *overrides,
            out=out,
            orbit=orbit,
            probabilities=probabilities,
            workers=workers,
            weights=weights,
            refuse_code=refuse_code,
        ),
        describe_files,
        json,
    )
