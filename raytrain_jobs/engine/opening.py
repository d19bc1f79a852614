"""Decides, before any training, whether a job starts a run, continues it, or is refused."""

import logging
import shlex

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import flatten
from raytrain_jobs.engine.evaluation import preview_indices
from raytrain_jobs.engine.findings import checking, collecting
from raytrain_jobs.engine.plan import Plan
from raytrain_jobs.engine.schedules import learning_rate
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage import recipe
from raytrain_jobs.storage.checkpoints import newest_checkpoint
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.status import STATUS_FILE, Status, read_status, write_status
from raytrain_jobs.storage.weights import weights_source

log = logging.getLogger(__name__)


def resolve_job(task: Task) -> None:
    """All checks that need the data but not the run folder."""
    written = flatten(task.job.model_dump())
    with collecting() as found, checking(task.root):
        task.resolve()
    if found.faults:
        raise found.as_error()
    task.keys_from_data = tuple(key for key, now in flatten(task.job.model_dump()).items() if now != written.get(key))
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
    labels = task.label_checksums()
    if status is not None and (has_checkpoint or status.state == "finished"):
        relabelled = recipe.label_changes(run, labels)
        _require_same_recipe(task, run, status, samples, relabelled)
        is_finished = status.state == "finished" and (status.stopped_early or status.step == plan.total_steps)
        if relabelled and (is_finished or has_checkpoint):
            effect = (
                "Its scores are from the old ones; `eval` uses the new." if is_finished else "It goes on with the new."
            )
            log.warning("Since this run last trained, %s. %s", ", and ".join(relabelled), effect)
        if is_finished:
            return False
    if status is None or not has_checkpoint:
        require_first_weights(job)
        recipe.keep_earlier_results(run, job)
        status = Status(task=job.task, total_steps=plan.total_steps, headline=task.headline.name)
    write_status(run, status.model_copy(update={"state": "running", "error": None}))
    recipe.write_job(run, job)
    recipe.write_samples(run, samples, labels)
    return True


def require_first_weights(job: Job) -> None:
    if job.model.init_from:
        weights_source(job.model.init_from)


def require_same_samples(task: Task, run: RunFolder) -> None:
    """A worker lists the data for itself, perhaps hours after the driver, or on a node with another copy."""
    if changes := recipe.sample_changes(run, sample_names(task)):
        raise recipe.refusal(run, changes)


def sample_names(task: Task) -> recipe.SampleNames:
    return {"train": list(task.training_samples().names), "val": list(task.scoring_samples("val").names)}


def _require_same_recipe(
    task: Task, run: RunFolder, status: Status, samples: recipe.SampleNames, relabelled: list[str]
) -> None:
    job, plan = task.job, Plan.of(task)
    if status.task != job.task:
        raise recipe.refusal(run, [f"task was {status.task} and is now {job.task}"])
    before = recipe.stored_job(run, type(job))
    if job.train.precision == "auto":
        job.train.precision = before.train.precision
    changes, other_samples = recipe.job_changes(before, job), recipe.sample_changes(run, samples)
    if changes and not other_samples and all(change.split()[0] in task.keys_from_data for change in changes):
        raise _refusal_of_data(run, changes, relabelled)
    changes += other_samples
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


def _refusal_of_data(run: RunFolder, changes: list[str], relabelled: list[str]) -> InputError:
    cause = (
        f"{', and '.join(relabelled)}. With them,"
        if relabelled
        else "the job leaves keys to the data and its labels, and"
    )
    own_job = (
        f"train {shlex.quote(run.path('job.yaml'))}" if run.is_local else f"train a copy of {run.path('job.yaml')}"
    )
    return InputError(
        f"{run.location} cannot go on as it is: {cause} what follows from the data has changed:"
        + "".join(f"\n  {change}" for change in changes)
        + f"\nTo continue with the run's own values, {own_job}, with your overrides. To start anew, choose another "
        "name (name=...), or pass --fresh, which sets the old run aside and deletes nothing."
    )
