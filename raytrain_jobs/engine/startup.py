"""Brings every worker to the same state: settled precision, and first weights or the newest checkpoint."""

from raytrain_jobs.engine.events import Notice
from raytrain_jobs.engine.hardware import describe_environment, native_precision
from raytrain_jobs.engine.plan import check_worker_count
from raytrain_jobs.engine.seeding import Purpose, seed_generators
from raytrain_jobs.engine.state import TrainState
from raytrain_jobs.engine.task import Task
from raytrain_jobs.engine.transfer import start_from
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage import recipe
from raytrain_jobs.storage.checkpoints import newest_checkpoint, read_checkpoint
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.status import read_status, update_status


def settle_hardware(task: Task, worker: Worker, run: RunFolder) -> int:
    """Settles the job's precision, records the environment, and returns the torch threads to use."""
    job = task.job
    check_worker_count(job, worker.world_size)
    if job.synchronises_norm() and worker.device.type != "cuda":
        raise InputError("model.norm is sync, which needs GPUs; set model.norm=batch.")
    offers = set(worker.gather(native_precision(worker.device)))
    settled = _settle(task, worker, run, offers) if worker.rank == 0 else ("auto", None)
    job.train.precision, pinned_threads = worker.from_rank_zero(settled)
    return pinned_threads or worker.cpus


def _settle(task: Task, worker: Worker, run: RunFolder, offers: set[str]) -> tuple[str, int | None]:
    job, before = task.job, read_status(run).environment
    if job.train.precision == "auto":  # a restart of the workers finds the first start's choice
        job.train.precision = recipe.stored_job(run, type(job)).train.precision
    if job.train.precision == "auto":
        job.train.precision = next(name for name in ("fp32", "fp16", "bf16") if name in offers)
        recipe.write_job(run, job)
    pinned = None
    if job.train.exact:
        pinned = before.get("threads") or (1 if job.run.cpus == "auto" else job.run.cpus)
    now = describe_environment(worker.device, pinned or worker.cpus)
    changed = [f"{key} {before[key]} is now {now[key]}" for key in now if before.get(key, now[key]) != now[key]]
    if job.train.exact and changed:
        worker.emit(Notice(f"The result may not match an unbroken run bit for bit: {', '.join(changed)}."))
    if job.synchronises_norm():
        worker.emit(Notice("With model.norm: sync, the weights depend on the number of workers."))
    update_status(run, environment=now)
    return job.train.precision, pinned


def starting_state(task: Task, worker: Worker, run: RunFolder) -> TrainState:
    checkpoint = worker.from_rank_zero(_pick_checkpoint(worker, run) if worker.rank == 0 else None)
    worker.mark("building the model")
    seed_generators(task.job.seed, Purpose.WEIGHTS)
    model = task.build_model(first_start=checkpoint is None and worker.rank == 0)
    if checkpoint is None and worker.rank == 0 and task.job.model.init_from:
        worker.emit(Notice(start_from(task, model, task.job.model.init_from)))
    if checkpoint is None:
        first_weights = worker.from_rank_zero(model.state_dict() if worker.rank == 0 else {})
        if worker.rank > 0:
            model.load_state_dict(first_weights)
    state = TrainState(task, model, worker.device)
    if checkpoint is not None:
        worker.mark("reading the checkpoint")
        state.restore(read_checkpoint(run, checkpoint), with_totals=worker.rank == 0)
    return state


def _pick_checkpoint(worker: Worker, run: RunFolder) -> str | None:
    worker.mark("looking for a checkpoint")
    checkpoint, damaged = newest_checkpoint(run)
    for name in damaged:
        instead = "an earlier one" if checkpoint else "the beginning"
        worker.emit(Notice(f"{run.path(name)} is incomplete or damaged; going on from {instead}."))
        run.move(name, f"damaged/{name.rpartition('/')[2]}")  # so that it never displaces a whole one
    return checkpoint
