import os
from dataclasses import dataclass
from pathlib import Path

from raytrain_jobs.commands.trained import trained_model, writing_into
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.console.progress import counted
from raytrain_jobs.errors import InputError


@dataclass(frozen=True)
class ExportResult:
    run: Path | str
    out: Path
    files: list[Path]


def export(
    run: str | os.PathLike[str], *overrides: str, format: str, out: str | os.PathLike[str], weights: str = "best"
) -> ExportResult:
    """Writes a run's model in a form that other programs read.

    Args:
        run: The run folder.
        overrides: `key=value` changes to how it is exported.
        format: mesh, for a rendering run.
        out: A .ply file, or a folder for a mesh of each frame.
        weights: best or last.
    """
    with progress_console() as console, trained_model(run, weights, overrides) as trained, writing_into(out) as path:
        task = trained.task
        if format not in task.export_formats:
            fix = f"use {' or '.join(task.export_formats)}" if task.export_formats else "it has no export yet"
            raise InputError(f"format is {format!r}, which a {task.job.task} run does not have; {fix}.")
        files = list(counted(task.export(trained.model, format, path), "Exporting", console))
    return ExportResult(trained.run.location, path, files)
