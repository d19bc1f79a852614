import os
from dataclasses import dataclass
from pathlib import Path

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.places import writing_into
from raytrain_jobs.commands.trained import inferring, read_trained
from raytrain_jobs.console.messages import progress_console, quietly
from raytrain_jobs.console.progress import counted
from raytrain_jobs.errors import InputError


@dataclass(frozen=True)
class ExportResult:
    run: Path | str
    out: Path
    files: list[Path]


@command
def export(
    run: str | os.PathLike[str],
    *overrides: str,
    format: str,
    out: str | os.PathLike[str],
    weights: str = "best",
    refuse_code: bool = False,
) -> ExportResult:
    """Writes a run's model in a form that other programs read.

    Args:
        run: A run folder, a search's folder or a weights file.
        overrides: `key=value` changes to how it is exported.
        format: onnx for segmentation and counting, or mesh for rendering.
        out: A file such as .onnx, .ply, .obj or .glb, or a folder; a person gets a mesh of each frame there.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    with progress_console() as console, writing_into(out) as path:
        trained = read_trained(run, weights, overrides, refuse_code, factories=("data.factory",) * (format == "mesh"))
        task = trained.task
        if format not in task.export_formats:
            fix = f"use {' or '.join(task.export_formats)}" if task.export_formats else "it has no export"
            raise InputError(f"format is {format!r}, which a {task.job.task} run does not have; {fix}.")
        with inferring(task), quietly():
            files = list(counted(task.export(trained.model(), format, path), "Exporting", console))
    return ExportResult(trained.run.location, path, files)
