"""`runs` and `report`, which need only run folders."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_jobs.commands.guard import command, reading, writing_into
from raytrain_jobs.errors import InputError
from raytrain_jobs.reports.page import render_page
from raytrain_jobs.reports.run_reader import RunReader, true_state
from raytrain_jobs.run_files import SEARCH_FILE, STATUS_FILE, TRIALS
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import read_search

_GENERATOR = b'name="generator" content="raytrain-jobs"'


@dataclass(frozen=True)
class RunsResult:
    storage: Path | str
    runs: list[dict[str, Any]]
    """Newest first: `name`, `task`, `state`, `step`, `total_steps`, `metric`, `best`, `age_seconds` and `run`."""


@command
def runs(storage: str | os.PathLike[str] = "runs") -> RunsResult:
    """Lists the runs and searches in a storage, or the trials of a search.

    Args:
        storage: A folder, or an s3:// or gs:// URI.
    """
    folder = RunFolder.at(storage)
    with reading(folder.location):
        if not folder.exists("") or folder.is_file(""):
            raise InputError(f"{folder.location} is not a folder; give the run.storage of your jobs.")
        names = folder.list(TRIALS if folder.is_search else "")
        rows = [row for name in names if (row := _row(folder.child(name)))]
    return RunsResult(folder.location, sorted(rows, key=lambda row: row["age_seconds"]))


def _row(folder: RunFolder) -> dict[str, Any] | None:
    if folder.is_file("") or (file := next(filter(folder.is_file, (STATUS_FILE, SEARCH_FILE)), None)) is None:
        return None
    row = dict.fromkeys(("name", "task", "state", "step", "total_steps", "metric", "best"))
    try:
        row |= _of_run(folder) if file == STATUS_FILE else _of_search(folder)
    except InputError:
        row["state"] = "unreadable"
    age = max(0.0, time.time() - folder.changed_at(file).timestamp())
    return row | {"name": folder.split()[1], "age_seconds": round(age, 3), "run": folder.location}


def _of_run(folder: RunFolder) -> dict[str, Any]:
    run = RunReader(folder, "")
    found = {"state": run.state, "metric": run.status.headline, "best": run.best_score}
    return run.status.model_dump(include={"task", "step", "total_steps"}) | found


def _of_search(folder: RunFolder) -> dict[str, Any]:
    search = read_search(folder)
    best = search.score(search.best) if search.best else None
    state, step = true_state(folder, search.state), sum(trial.step for trial in search.trials)
    return {"task": f"{search.task} (search)", "state": state, "step": step, "metric": search.metric, "best": best}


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
    with reading("the run"):
        page = render_page([RunFolder.at(run) for run in runs])
    with writing_into(out) as path:
        if path.exists() and (start := path.read_bytes()[:1000]) and _GENERATOR not in start:
            raise InputError(f"{path} exists and is not an earlier report; choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    return ReportResult(path)
