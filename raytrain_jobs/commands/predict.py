import os
from dataclasses import dataclass
from pathlib import Path

from raytrain_jobs.commands.trained import trained_model
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.console.progress import counted
from raytrain_jobs.errors import InputError


@dataclass(frozen=True)
class PredictResult:
    run: Path
    out: Path
    files: list[Path]
    """The predictions, without their overlays."""


def predict(
    run: str | os.PathLike[str],
    source: str | os.PathLike[str],
    *overrides: str,
    out: str | os.PathLike[str],
    weights: str = "best",
) -> PredictResult:
    """Writes a run's predictions for new input. It needs no training data.

    Args:
        run: The run folder.
        source: An image, or a folder of images.
        overrides: `key=value` changes to how inference runs.
        out: The folder to write into.
        weights: best or last.
    """
    source_path, out_path = (Path(path).expanduser().absolute() for path in (source, out))
    if not source_path.exists():
        raise InputError(f"{source_path} does not exist; check the path of the input.")
    with progress_console() as console, trained_model(run, weights, overrides) as trained:
        try:
            written = trained.task.predict(trained.model, source_path, out_path)
            files = list(dict.fromkeys(counted(written, "Predicting", console)))
        except OSError as error:
            raise InputError(f"Cannot write into {out_path} ({error}); choose another --out.") from error
    return PredictResult(Path(trained.run.root), out_path, files)
