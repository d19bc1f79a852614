"""Run set-up. The driver starts a run, continues it or refuses; then every worker comes to the same state."""

import logging
import shlex
from dataclasses import replace

import numpy as np

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import job_at
from raytrain_jobs.config.optimization import TorchSchedule
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.config.section import flatten
from raytrain_jobs.data.shards.records import ShardNames
from raytrain_jobs.data.validation import checking, collecting
from raytrain_jobs.engine.evaluation import preview_indices
from raytrain_jobs.engine.own_callbacks import OwnCallbacks
from raytrain_jobs.engine.sampling import Plan, Purpose, check_worker_count, seed_generators
from raytrain_jobs.engine.schedules import learning_rate
from raytrain_jobs.engine.state import TrainState
from raytrain_jobs.engine.task import Streams, TaskParts
from raytrain_jobs.engine.worker import Worker, describe_environment, native_precision
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.events import Notice
from raytrain_jobs.models.transfer import start_from
from raytrain_jobs.run_files import DAMAGED, JOB_FILE
from raytrain_jobs.storage import stored
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import Status, read_status, record_environment, record_new_run, record_state
from raytrain_jobs.storage.scratch import remove_abandoned
from raytrain_jobs.storage.weights import Snapshot, newest_checkpoint, read_checkpoint, weights_source

log = logging.getLogger(__name__)


def resolve_job(task: TaskParts) -> TaskParts:
    """The task with what its job leaves to the data, after all checks that need the data but no run folder."""
    for key, name in references(task.job.model_dump(include={"optimizer", "schedule", "train"})).items():
        import_own(key, name, task.job.run.code)
    OwnCallbacks(task.job)
    with collecting() as found, checking(task.data.root):
        resolved = task.resolved()
    if found.faults:
        raise found.as_error()
    check_plan(resolved)
    _check_changes(resolved)
    store_scans(resolved)
    written, now = (flatten(one.job.model_dump()) for one in (task, resolved))
    filled = tuple(key for key in now if now[key] != written.get(key))
    return replace(resolved, keys_from_data=filled, skipped=tuple((one.file, one.message) for one in found.skipped))


def store_scans(task: TaskParts) -> None:
    if isinstance(task.data, Streams) and (scans := task.data.stored_scans):
        scans.save()


def _check_changes(task: TaskParts) -> None:
    """Against the data, now and not hours into the run."""
    for change in task.job.train.changes:
        if not any(key.startswith(("loss.", "data.")) for key in change.values):
            continue
        job, what = job_at(task.job, change.step), f"With train.changes, from step {change.step} on"
        written = flatten(job.model_dump())
        with collecting() as found, checking(task.data.root):
            now = flatten(task.rebuilt(job).resolved().job.model_dump())
        if found.faults:
            raise InputError(f"{what}: {found.as_error()}")
        if left := [key for key in change.values if now.get(key) != written.get(key)]:
            raise InputError(f"{what}, {left[0]} is left to the data; give its value, {now.get(left[0])}.")


def check_plan(task: TaskParts) -> None:
    preview_indices(task.job.run.previews, task.data.scoring_samples("val").names)
    plan, schedule = Plan.of(task), task.job.schedule
    plan.indices(0, 0)
    warmup_steps = schedule.warmup * (plan.steps_per_epoch if schedule.unit == "epoch" else 1)
    if warmup_steps >= plan.total_steps:
        log.warning("schedule.warmup lasts %d steps, and the whole run %d.", warmup_steps, plan.total_steps)
    if late := [change.step for change in task.job.train.changes if change.step >= plan.total_steps]:
        log.warning("The run ends at step %d, before the train.changes of step %s.", plan.total_steps, name_some(late))
    if plan.cumulative_weights is not None:
        shares, names = np.diff(plan.cumulative_weights, prepend=0), task.data.training_samples().names
        if never := [names[index] for index in np.flatnonzero(shares == 0).tolist()]:
            log.warning("These training samples have the weight 0, and are never drawn: %s.", name_some(never))


def open_run(task: TaskParts, run: RunFolder) -> TaskParts | None:
    """Records a resolved job in its run folder. Returns it as the run has it, or None if nothing is left to train."""
    job, plan, samples = task.job, Plan.of(task), sample_names(task)
    remove_abandoned()
    run.remove_partial_files()
    status = read_status(run) if run.is_run else None
    has_checkpoint = status is not None and newest_checkpoint(run)[0] is not None
    labels = task.data.label_checksums()
    if status is not None and (has_checkpoint or status.state == "finished"):
        if status.task != job.task:
            raise stored.refusal(run, [f"task was {status.task} and is now {job.task}"])
        task, relabelled = _with_stored_precision(task, run), stored.label_changes(run, labels)
        _require_same_job(task, run, status, samples, relabelled)
        is_finished = status.state == "finished" and (status.stopped_early or status.step == plan.total_steps)
        if relabelled and (is_finished or has_checkpoint):
            effect = "Its scores are from the old ones; `eval` uses" if is_finished else "It goes on with"
            log.warning("Since this run last trained, %s. %s the new.", ", and ".join(relabelled), effect)
        if is_finished:
            return None
    if status is None or not has_checkpoint:
        require_first_weights(job)
        stored.keep_earlier_results(run, job)
        record_new_run(run, job.task, plan.total_steps, task.training.headline.name)
    else:
        record_state(run, "running")
    stored.write_job(run, task.job)
    stored.write_samples(run, samples, labels)
    stored.write_skipped(run, task.skipped)
    return task


def _with_stored_precision(task: TaskParts, run: RunFolder) -> TaskParts:
    """`auto` means what the run's first start chose."""
    if task.job.train.precision != "auto":
        return task
    return task.with_precision(stored.read_stored_job(run, type(task.job)).train.precision)


def require_first_weights(job: Job) -> None:
    if job.model.init_from:
        weights_source(job.model.init_from)


def require_same_samples(task: TaskParts, run: RunFolder) -> None:
    """A worker lists the data for itself, perhaps hours after the driver, or on a node with another copy."""
    if changes := stored.sample_changes(run, sample_names(task)):
        raise stored.refusal(run, changes)


def sample_names(task: TaskParts) -> stored.SampleNames:
    splits = {"train": task.data.training_samples().names, "val": task.data.scoring_samples("val").names}
    return {split: names.in_brief if isinstance(names, ShardNames) else list(names) for split, names in splits.items()}


def _require_same_job(
    task: TaskParts, run: RunFolder, status: Status, samples: stored.SampleNames, relabelled: list[str]
) -> None:
    job, plan = task.job, Plan.of(task)
    before = stored.read_stored_job(run, type(job))
    changes, other_samples = stored.job_changes(before, job, status.step), stored.sample_changes(run, samples)
    if changes and not other_samples and all(change.split()[0] in task.keys_from_data for change in changes):
        raise _refusal_of_data(run, changes, relabelled)
    changes += other_samples
    before.train.steps = status.total_steps  # a length that was asked for but never trained towards does not bind
    old_plan = Plan(before, plan.sample_count, plan.samples_per_micro_batch)
    if not changes and plan.total_steps < old_plan.total_steps:
        changes = [f"its length was {old_plan.total_steps} steps and is now {plan.total_steps}; it may only grow"]
    if changes:
        raise stored.refusal(run, changes)
    if plan.total_steps > old_plan.total_steps and not status.stopped_early:
        effect = ""
        if isinstance(job.schedule, TorchSchedule):
            effect = "" if job.schedule.name == "plateau" else " The schedule is made anew for that length."
        elif (old := learning_rate(old_plan, status.step)) != (new := learning_rate(plan, status.step)):
            rates = f"goes from {old:.3g} to {new:.3g}" if job.optimizer.lr else "changes"
            effect = f" The schedule stretches: the rate at step {status.step} {rates}."
        log.warning("The run grows from %d to %d steps.%s", old_plan.total_steps, plan.total_steps, effect)


def _refusal_of_data(run: RunFolder, changes: list[str], relabelled: list[str]) -> InputError:
    cause = "the job leaves keys to the data and its labels, and"
    cause = f"{', and '.join(relabelled)}. With them," if relabelled else cause
    own_job = f"train {shlex.quote(run.path(JOB_FILE))}" if run.is_local else f"train a copy of {run.path(JOB_FILE)}"
    return InputError(
        f"{run.location} cannot go on as it is: {cause} what follows from the data has changed:"
        + "".join(f"\n  {change}" for change in changes)
        + f"\nTo continue with the run's own values, {own_job}, with your overrides. To start anew, choose another "
        "name (name=...), or pass --fresh, which sets the old run aside and deletes nothing."
    )


def settle_hardware(task: TaskParts, worker: Worker, run: RunFolder) -> tuple[TaskParts, int]:
    """Returns the task with its precision settled, and the torch threads to use. It records the environment."""
    job = task.job
    check_worker_count(job, worker.world_size)
    if job.synchronises_norm() and worker.device.type != "cuda":
        raise InputError("model.norm is sync, which needs GPUs; set model.norm=batch.")
    offers = set(worker.gather(native_precision(worker.device)))
    settled = _settle(task, worker, run, offers) if worker.rank == 0 else ("auto", None)
    precision, pinned_threads = worker.from_rank_zero(settled)
    return task.with_precision(precision), pinned_threads or worker.cpus


def _settle(task: TaskParts, worker: Worker, run: RunFolder, offers: set[str]) -> tuple[str, int | None]:
    job, before = _with_stored_precision(task, run).job, read_status(run).environment
    if job.train.precision == "auto":
        job = job.with_values({"train.precision": next(name for name in ("fp32", "fp16", "bf16") if name in offers)})
        stored.write_job(run, job)
    pinned = None
    if job.train.exact:
        pinned = before.get("threads") or (1 if job.run.cpus == "auto" else job.run.cpus)
    now = describe_environment(worker.device, pinned or worker.cpus)
    changed = [f"{key} {before[key]} is now {now[key]}" for key in now if before.get(key, now[key]) != now[key]]
    if job.train.exact and changed:
        worker.emit(Notice(f"The result may not match an unbroken run bit for bit: {', '.join(changed)}."))
    if job.synchronises_norm():
        worker.emit(Notice("With model.norm: sync, the weights depend on the number of workers."))
    record_environment(run, now)
    return job.train.precision, pinned


def newest_snapshot(worker: Worker, run: RunFolder) -> Snapshot | None:
    """Of the newest usable checkpoint."""
    checkpoint = worker.from_rank_zero(_pick_checkpoint(worker, run) if worker.rank == 0 else None)
    worker.mark("reading the checkpoint")
    return read_checkpoint(run, checkpoint) if checkpoint else None


def starting_state(task: TaskParts, plan: Plan, worker: Worker, snapshot: Snapshot | None) -> TrainState:
    """The same state on every rank: from the snapshot, or else from rank 0's first weights."""
    worker.mark("building the model")
    seed_generators(task.job.seed, Purpose.WEIGHTS)
    model = task.training.build_model(first_start=snapshot is None and worker.rank == 0)
    if snapshot is None and worker.rank == 0 and task.job.model.init_from:
        worker.emit(Notice(start_from(task.job, model, task.training.transferable)))
    if snapshot is None:
        first_weights = worker.from_rank_zero(model.state_dict() if worker.rank == 0 else {})
        if worker.rank > 0:
            model.load_state_dict(first_weights)
    state = TrainState(task, plan, model, worker.device)
    if snapshot is not None:
        state.restore(snapshot, with_totals=worker.rank == 0)
    return state


def _pick_checkpoint(worker: Worker, run: RunFolder) -> str | None:
    worker.mark("looking for a checkpoint")
    checkpoint, damaged = newest_checkpoint(run)
    for name in damaged:
        instead = "an earlier one" if checkpoint else "the beginning"
        worker.emit(Notice(f"{run.path(name)} is incomplete or damaged; going on from {instead}."))
        run.move(name, f"{DAMAGED}/{name.rpartition('/')[2]}")  # so that it never displaces a whole one
    return checkpoint
