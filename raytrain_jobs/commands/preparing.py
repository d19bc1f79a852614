"""`init` and `check`: from a folder of data to a job that is ready to train."""

import os
import shlex
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from raytrain_jobs.commands.full_scan import reading_all
from raytrain_jobs.commands.guard import command, writing_into
from raytrain_jobs.commands.training import check_settings
from raytrain_jobs.config.loading import JobSource, read_job, set_value
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text_files import dump_commented_yaml
from raytrain_jobs.console.progress import progress_console
from raytrain_jobs.console.text import printable
from raytrain_jobs.data.images import to_pillow
from raytrain_jobs.data.inventory import NamesItsFiles, account_for
from raytrain_jobs.data.validation import Finding, checking, collecting
from raytrain_jobs.engine.run_setup import check_plan, store_scans
from raytrain_jobs.engine.sampling import Plan, Purpose, restored_generators, seed_generators
from raytrain_jobs.engine.task import ChoosesRecipe, PreparesInput, Streams, Suggestions, TaskParts
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import refuse_to_overwrite, signed
from raytrain_jobs.storage.folder import RunFolder, write_whole
from raytrain_jobs.storage.lock import writing_storage
from raytrain_jobs.tasks import build_task, find_task

_DEFAULTS_LEFT_OUT: dict[str, Any] = {"data.mask_values": "index", "data.scaling": None, "data.keep_together": []}
_SHEET_SAMPLES, _SHEET_COLUMNS, _CELL_WIDTH = 12, 3, 480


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
        data: The data set's folder or URI; for rendering also a video, or a folder of photographs without poses.
        overrides: `key=value` settings for the job, such as those that a message asks for.
        out: The job file to write. It must not exist.
    """
    with progress_console() as console, writing_into(out) as path:
        if path.exists():
            raise InputError(f"{path} exists; choose another --out, or remove it.")
        start = {"name": path.stem.lstrip("."), "task": task, "data": {"root": str(data)}}
        given, suggestions = flatten(read_job({}, overrides)), None
        for key, value in find_task(read_job(start, overrides)).job_type.preferred_for_new_jobs(given).items():
            set_value(start, key, value)
            given.pop(key, None)  # asking for our own choice displaces nothing
        first = reading_all(build_task(read_job(start, overrides)), console)
        with collecting() as found, checking(first.job.data.root):
            if isinstance(first.data, PreparesInput) and (made := first.data.prepare(path)):
                overrides = tuple(override for override in overrides if not override.startswith("data.root="))
                first = build_task(read_job(start, [*overrides, f"data.root={made}"]))
            set_value(start, "data.root", first.job.data.root)
            with checking(first.data.root):
                suggestions = first.data.suggest()
        first_look = found  # some choices are not made again once the job file has their keys
        if suggestions is None:
            raise found.as_error()
        _follow(suggestions, start, given)
        built = unresolved = reading_all(build_task(read_job(start, overrides)), console, earlier=first)
        with collecting() as found, checking(built.data.root):
            built = built.resolved()
            _account_for_files(built)
            if isinstance(built.data, ChoosesRecipe):
                suggestions |= built.data.choose_recipe([key.removeprefix("tune.space.") for key in given])
                _follow(suggestions, start, given)
        values = read_job(start, overrides)
        doubts = {one.message for one in first_look.warnings} - {one.message for one in found.warnings}
        found.assumptions[:0] = [
            text for text in (*first_look.assumptions, *sorted(doubts)) if text not in found.assumptions
        ]
        store_scans(built)
        if str(built.data.root) in (fault.file for fault in found.faults):  # not one file's, so the job is a guess
            raise found.as_error()
        for key, value in _settled(built, unresolved).items():
            set_value(values, key, value)
        set_value(values, "run.workers", flatten(values).get("run.workers", "auto"))
        comments = {key: comment for key, (_, comment) in suggestions.items() if comment and key not in given}
        comments["run.workers"] = "one Ray worker a GPU, or else a core; 0 trains in this process"
        path.parent.mkdir(parents=True, exist_ok=True)
        text = _heading(path, found.assumptions) + dump_commented_yaml(values, comments)
        path.write_text(text, "utf-8", "backslashreplace")
    return InitResult(path, flatten(values).get("data.format"), found.assumptions, len(found.faults))


def _settled(task: TaskParts, unresolved: TaskParts) -> dict[str, Any]:
    """For streamed data, that is all that the scan has found: training would have only a sample to tell it from."""
    if isinstance(task.data, Streams) and task.data.stored_scans:
        before, now = (flatten(one.job.model_dump()) for one in (unresolved, task))
        return {key: value for key, value in now.items() if value != before.get(key)}
    found = {key: attrgetter(key)(task.job) for key in task.data.settled_keys}
    return {key: value for key, value in found.items() if value not in ("auto", _DEFAULTS_LEFT_OUT.get(key, "auto"))}


def _account_for_files(task: TaskParts) -> None:
    if isinstance(task.data, NamesItsFiles):
        account_for(task.data.root, task.data.files_used(), task.data.choosing_keys)


def _follow(suggestions: Suggestions, values: dict[str, Any], given: dict[str, Any]) -> None:
    for key, (value, _) in suggestions.items():
        if not _is_displaced(key, given):
            set_value(values, key, value)


def _is_displaced(key: str, given: dict[str, Any]) -> bool:
    """A user who picks the model or the optimiser gets its own defaults, not the settings that suit ours."""
    section = key.rpartition(".")[0]
    choices = [f"{section}.name", f"{section}.factory", *["model.backbone"] * (key == "model.stages")]
    return any(choice in given for choice in choices)


def _heading(path: Path, assumptions: list[str]) -> str:
    lines = [f"raytrain-jobs train {shlex.quote(path.name)}"]
    for text in assumptions:
        lines += textwrap.wrap(text, 110, initial_indent="- ", subsequent_indent="  ")
    return "".join(f"# {part}\n" for line in lines for part in printable(line).splitlines())


@dataclass(frozen=True)
class CheckResult:
    faults: list[Finding]
    """Each has a `file` and a `message`. Training stops at any of them."""
    warnings: list[Finding]
    assumptions: list[str]
    statistics: list[dict[str, Any]]
    sheet: Path | str | None
    """A picture of augmented training samples with their labels."""


@command
def check(job: JobSource, *overrides: str, out: str | os.PathLike[str] | None = None) -> CheckResult:
    """Lists every fault in a job's data, summarises its labels, and draws a sheet of samples.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`.
        out: Where the sheet goes; by default NAME-samples.png in `run.storage`.
    """
    with progress_console() as console, restored_generators(torch.device("cpu")), collecting() as found:
        task = build_task(read_job(job, overrides))
        check_settings(task.job)
        task = reading_all(task, console)
        statistics, sheet, is_resolved = [], None, False
        with checking(task.data.root):
            task = task.resolved()
            check_plan(task)
            is_resolved = True
        with checking(task.data.root):
            _account_for_files(task)
            task.data.check()
        store_scans(task)
        if is_resolved:
            statistics, sheet = task.data.statistics(), _draw_sheet(task)
        # The quick and the thorough look find some faults twice.
        faults, warnings = sorted(set(found.faults)), sorted(set(found.warnings))
        place = _write_sheet(sheet, task, out) if sheet else None
        return CheckResult(faults, warnings, found.assumptions, statistics, place)


def _draw_sheet(task: TaskParts) -> bytes | None:
    """The first samples that training would see."""
    samples, plan, pictures = task.data.training_samples(), Plan.of(task), []
    places = ((step, number) for step in range(_SHEET_SAMPLES) for number in range(task.job.micro_batches))
    slots = [(*place, slot, index) for place in places for slot, index in enumerate(plan.indices(*place))]
    for *position, index in slots[:_SHEET_SAMPLES]:
        seed_generators(task.job.seed, Purpose.SAMPLE, *position)
        with suppress(InputError):  # it is among the faults
            if (picture := task.data.draw_sample(samples.load(index))) is not None:
                pictures.append(to_pillow(picture))
    if not pictures:
        return None
    cell = (_CELL_WIDTH, min(_CELL_WIDTH, max(1, _CELL_WIDTH * pictures[0].height // pictures[0].width)))
    rows = -(-len(pictures) // _SHEET_COLUMNS)
    sheet = Image.new("RGB", (_SHEET_COLUMNS * (cell[0] + 4), rows * (cell[1] + 4)), "white")
    for number, drawn in enumerate(pictures):
        row, column = divmod(number, _SHEET_COLUMNS)
        sheet.paste(ImageOps.contain(drawn, cell), (column * (cell[0] + 4) + 2, row * (cell[1] + 4) + 2))
    return signed(sheet)


def _write_sheet(sheet: bytes, task: TaskParts, out: str | os.PathLike[str] | None) -> Path | str:
    if out is None:
        storage, name = RunFolder.at(task.job.run.storage), f"{task.job.name}-samples.png"
        with writing_storage(storage):
            storage.write(name, sheet)
        return storage.child(name).location
    with writing_into(out) as path:
        refuse_to_overwrite([path])
        write_whole(path, sheet)
    return path
