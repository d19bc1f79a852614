"""Decides, before any training, whether a job starts a run, continues it, or is refused."""

import logging

from raytrain_jobs.engine.evaluation import preview_indices
from raytrain_jobs.engine.findings import checking, collecting
from raytrain_jobs.engine.plan import Plan
from raytrain_jobs.engine.schedules import learning_rate
from raytrain_jobs.engine.task import Task
from raytrain_jobs.engine.transfer import source_file
from raytrain_jobs.storage import recipe
from raytrain_jobs.storage.checkpoints import newest_checkpoint
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.status import STATUS_FILE, Status, read_status, write_status

log = logging.getLogger(__name__)


def resolve_job(task: Task) -> None:
    """All checks that need the data but not the run folder."""
    with collecting() as found, checking(task.root):
        task.resolve()
    if found.faults:
        raise found.as_error()
    check_plan(task)


def check_plan(task: Task) -> None:
    preview_indices(task.job.run.previews, task.scoring_samples("val").names)
    plan, schedule = Plan.of(task), task.job.schedule
    warmup_steps = schedule.warmup * (plan.steps_per_epoch if schedule.unit == "epoch" else 1)
    if warmup_steps >= plan.total_steps:
        log.warning("schedule.warmup lasts %d steps, and the whole run %d.", warmup_steps, plan.total_steps)


def open_run(task: Task, run: RunFolder) -> bool:
    """Records a resolved job in its run folder. Returns whether there is anything left to train."""
    job, plan, samples = task.job, Plan.of(task), sample_names(task)
    status = read_status(run) if run.exists(STATUS_FILE) else None
    has_checkpoint = status is not None and newest_checkpoint(run)[0] is not None
    if status is not None and (has_checkpoint or status.state == "finished"):
        _require_same_recipe(task, run, status, samples)
        if status.state == "finished" and (status.stopped_early or status.step == plan.total_steps):
            return False
    if status is None or not has_checkpoint:
        if job.model.init_from:
            source_file(job.model.init_from)
        recipe.keep_earlier_results(run)
        status = Status(task=job.task, total_steps=plan.total_steps, headline=task.headline.name)
    write_status(run, status.model_copy(update={"state": "running", "error": None}))
    recipe.write_job(run, job)
    recipe.write_samples(run, samples)
    return True


def require_same_samples(task: Task, run: RunFolder) -> None:
    """A worker lists the data for itself, perhaps hours after the driver, or on a node with another copy."""
    if changes := recipe.sample_changes(run, sample_names(task)):
        raise recipe.refusal(run, changes)


def sample_names(task: Task) -> recipe.SampleNames:
    return {"train": list(task.training_samples().names), "val": list(task.scoring_samples("val").names)}


def _require_same_recipe(task: Task, run: RunFolder, status: Status, samples: recipe.SampleNames) -> None:
    job, plan = task.job, Plan.of(task)
    if status.task != job.task:
        raise recipe.refusal(run, [f"task was {status.task} and is now {job.task}"])
    before = recipe.stored_job(run, type(job))
    if job.train.precision == "auto":
        job.train.precision = before.train.precision
    changes = recipe.job_changes(before, job) + recipe.sample_changes(run, samples)
    before.train.steps = status.total_steps  # a length that was asked for but never trained towards does not bind
    old_plan = Plan(before, plan.sample_count, plan.samples_per_micro_batch)
    if not changes and plan.total_steps < old_plan.total_steps:
        changes = [f"its length was {old_plan.total_steps} steps and is now {plan.total_steps}; it may only grow"]
    if changes:
        raise recipe.refusal(run, changes)
    if plan.total_steps > old_plan.total_steps and not status.stopped_early:
        old_rate, new_rate = learning_rate(old_plan, status.step), learning_rate(plan, status.step)
        stretch = f" The schedule stretches: the rate at step {status.step} goes from {old_rate:.3g} to {new_rate:.3g}."
        log.warning(
            "The run grows from %d to %d steps.%s",
            old_plan.total_steps,
            plan.total_steps,
            stretch if old_rate != new_rate else "",
        )
