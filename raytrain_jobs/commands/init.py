import os
import shlex
import textwrap
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.places import writing_into
from raytrain_jobs.config.loading import read_job, set_value
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.yaml import dump_commented_yaml
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.console.tables import printable
from raytrain_jobs.engine.findings import checking, collecting
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks import build_task

_DEFAULTS_LEFT_OUT = {"data.mask_values": "index"}


@dataclass(frozen=True)
class InitResult:
    job: Path
    format: str | None
    assumptions: list[str]
    faults: int
    """How many faults the quick look at the data found; `check` lists them."""


@command
def init(
    task: str, data: str | os.PathLike[str], *overrides: str, out: str | os.PathLike[str] = "job.yaml"
) -> InitResult:
    """Recognises a data set, and writes a job file that trains it.

    Args:
        task: segmentation, counting, rendering, or your own as module:Class.
        data: The data set's folder or URI.
        overrides: `key=value` settings for the job, such as those that a message asks for.
        out: The job file to write. It must not exist.
    """
    with progress_console(), writing_into(out) as path:
        if path.exists():
            raise InputError(f"{path} exists; choose another --out, or remove it.")
        start = {"name": path.stem.lstrip("."), "task": task, "data": {"root": str(data)}}
        first, given, suggestions = build_task(read_job(start, overrides)), flatten(read_job({}, overrides)), None
        set_value(start, "data.root", first.job.data.root)
        with collecting() as found, checking(first.root):
            suggestions = first.suggest()
        if suggestions is None:
            raise found.as_error()
        for key, (value, _) in suggestions.items():
            if not _is_displaced(key, given):
                set_value(start, key, value)
        values = read_job(start, overrides)
        built = build_task(values)
        with collecting() as found, checking(built.root):
            built.resolve()
        settled = {key: attrgetter(key)(built.job) for key in built.settled_keys}
        if any(fault.file == str(built.root) for fault in found.faults):  # not of one file, so the job would be a guess
            raise found.as_error()
        for key, value in settled.items():
            if value != _DEFAULTS_LEFT_OUT.get(key, "auto"):
                set_value(values, key, value)
        set_value(values, "run.workers", flatten(values).get("run.workers", 1))
        comments = {key: comment for key, (_, comment) in suggestions.items() if comment and key not in given}
        comments["run.workers"] = "Ray workers; 0 trains in this process"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            _heading(path, found.assumptions) + dump_commented_yaml(values, comments), "utf-8", "backslashreplace"
        )
    return InitResult(path, flatten(values).get("data.format"), found.assumptions, len(found.faults))


def _is_displaced(key: str, given: dict[str, Any]) -> bool:
    """A user who picks the model or the optimiser gets its own defaults, not the settings that suit ours."""
    section = key.rpartition(".")[0]
    return any(f"{section}.{choice}" in given for choice in ("name", "factory")) or (
        key == "model.stages" and "model.backbone" in given
    )


def _heading(path: Path, assumptions: list[str]) -> str:
    lines = [f"raytrain-jobs train {shlex.quote(path.name)}"]
    lines += [
        line for text in assumptions for line in textwrap.wrap(text, 110, initial_indent="- ", subsequent_indent="  ")
    ]
    return "".join(f"# {part}\n" for line in lines for part in printable(line).splitlines())
