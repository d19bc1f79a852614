import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from raytrain_jobs.commands.trained import trained_model, writing_into
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.console.progress import counted
from raytrain_jobs.errors import InputError


@dataclass(frozen=True)
class PredictResult:
    run: Path | str
    out: Path
    files: list[Path]
    """The predictions, without their overlays."""


def predict(
    run: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *overrides: str,
    out: str | os.PathLike[str],
    orbit: bool = False,
    weights: str = "best",
) -> PredictResult:
    """Writes a run's predictions for new input.

    Args:
        run: The run folder.
        source: An image or a folder of images; for rendering, a transforms JSON.
        overrides: `key=value` changes to how inference runs.
        out: The folder to write into.
        orbit: For rendering, write a turntable animation.
        weights: best or last.
    """
    if source is None and not orbit:
        raise InputError("There is nothing to predict; give an input, or --orbit for a rendering run.")
    source_path = None if source is None else Path(source).expanduser().absolute()
    if source_path and not source_path.exists():
        raise InputError(f"{source_path} does not exist; check the path of the input.")
    with progress_console() as console, trained_model(run, weights, overrides) as trained, writing_into(out) as folder:
        task, model = trained.task, trained.model
        written = chain(
            task.predict(model, source_path, folder) if source_path else (), task.orbit(model, folder) if orbit else ()
        )
        files = list(dict.fromkeys(counted(written, "Predicting", console)))
    return PredictResult(trained.run.location, folder, files)
