import os
from dataclasses import dataclass
from pathlib import Path

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.places import writing_into
from raytrain_jobs.errors import InputError
from raytrain_jobs.reports.page import render_page
from raytrain_jobs.storage.folder import RunFolder


@dataclass(frozen=True)
class ReportResult:
    out: Path


@command
def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] = "report.html") -> ReportResult:
    """Writes one self-contained HTML page about a run, or a comparison of several.

    Args:
        runs: Run folders, or a search's folder for all its trials.
        out: The page to write.
    """
    if not runs:
        raise InputError("There is nothing to report; give a run folder, such as runs/NAME.")
    try:
        page = render_page([RunFolder.at(run) for run in runs])
    except OSError as error:
        raise InputError(f"Cannot read the run ({error}); check the path and your access to it.") from error
    with writing_into(out) as path:
        if (
            path.exists()
            and b'name="generator" content="raytrain-jobs"' not in path.read_bytes()[:1000]
            and path.stat().st_size
        ):
            raise InputError(f"{path} exists and is not an earlier report; choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    return ReportResult(path)
