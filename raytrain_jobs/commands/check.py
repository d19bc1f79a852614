import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.places import writing_into
from raytrain_jobs.commands.train import check_placement
from raytrain_jobs.config.loading import JobSource, read_job
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.engine.findings import Finding, checking, collecting
from raytrain_jobs.engine.opening import check_plan
from raytrain_jobs.engine.plan import Plan
from raytrain_jobs.engine.seeding import Purpose, restored_generators, seed_generators
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import RunFolder, write_whole
from raytrain_jobs.tasks import build_task
from raytrain_jobs.vision.images import to_pillow
from raytrain_jobs.vision.outputs import refuse_to_overwrite, signed

_SHEET_SAMPLES, _SHEET_COLUMNS, _CELL_WIDTH = 12, 3, 480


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
    with progress_console(), restored_generators(torch.device("cpu")), collecting() as found:
        task = build_task(read_job(job, overrides))
        check_placement(task.job)
        statistics, sheet, is_resolved = [], None, False
        with checking(task.root):
            task.resolve()
            check_plan(task)
            is_resolved = True
        with checking(task.root):
            task.check()
        if is_resolved:
            statistics, sheet = task.statistics(), _draw_sheet(task)
        # The quick and the thorough look find some faults twice.
        faults, warnings = (
            sorted(set(findings), key=lambda one: (one.file, one.message))
            for findings in (found.faults, found.warnings)
        )
        return CheckResult(
            faults, warnings, found.assumptions, statistics, _write_sheet(sheet, task, out) if sheet else None
        )


def _draw_sheet(task: Task) -> bytes | None:
    """The first samples that training would see."""
    samples, plan, pictures = task.training_samples(), Plan.of(task), []
    places = ((step, number) for step in range(_SHEET_SAMPLES) for number in range(task.job.micro_batches))
    slots = [(*place, slot, index) for place in places for slot, index in enumerate(plan.indices(*place))]
    for *position, index in slots[:_SHEET_SAMPLES]:
        seed_generators(task.job.seed, Purpose.SAMPLE, *position)
        with suppress(InputError):  # it is among the faults
            if (picture := task.draw_sample(samples.load(index))) is not None:
                pictures.append(to_pillow(picture))
    if not pictures:
        return None
    cell = (_CELL_WIDTH, min(_CELL_WIDTH, max(1, _CELL_WIDTH * pictures[0].height // pictures[0].width)))
    sheet = Image.new(
        "RGB", (_SHEET_COLUMNS * (cell[0] + 4), -(-len(pictures) // _SHEET_COLUMNS) * (cell[1] + 4)), "white"
    )
    for number, drawn in enumerate(pictures):
        row, column = divmod(number, _SHEET_COLUMNS)
        sheet.paste(ImageOps.contain(drawn, cell), (column * (cell[0] + 4) + 2, row * (cell[1] + 4) + 2))
    return signed(sheet)


def _write_sheet(sheet: bytes, task: Task, out: str | os.PathLike[str] | None) -> Path | str:
    if out is None:
        storage, name = RunFolder.at(task.job.run.storage), f"{task.job.name}-samples.png"
        try:
            storage.write(name, sheet)
        except OSError as error:
            raise InputError(
                f"run.storage is {storage.location}, which cannot be written ({error}); choose another."
            ) from error
        return storage.child(name).location
    with writing_into(out) as path:
        refuse_to_overwrite([path])
        write_whole(path, sheet)
    return path
