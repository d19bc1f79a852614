"""The loop inside a TorchTrainer's worker: ours, or a user's own."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.actor import ActorHandle

from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.loop import train
from raytrain_jobs.engine.run_setup import open_run, resolve_job
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError
from raytrain_jobs.events import Event, Notice, Saved
from raytrain_jobs.run_files import CHECKPOINTS, STATUS_FILE
from raytrain_jobs.runtime import ray_compat, ray_features
from raytrain_jobs.runtime.faults import explain_fault, is_lost_machine, whole_traceback
from raytrain_jobs.runtime.ray_cluster import require_usable_gpu
from raytrain_jobs.runtime.ray_mailbox import Fault, Heartbeat, Workers
from raytrain_jobs.runtime.ray_probe import problem_here
from raytrain_jobs.storage import buckets
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.stored import in_stored_reading
from raytrain_jobs.storage.trackers.forwarding import forwarding

BuildTask = Callable[..., TaskParts]
"""`tasks.build_task`, which lies above this package."""


class _RayWorker(Worker):
    """Under a user's own TorchTrainer, whose CheckpointConfig decides which checkpoints stay."""

    manages_checkpoints = False
    checkpoint_prefix = f"{CHECKPOINTS}/ray/"

    def __init__(self) -> None:
        context = ray.train.get_context()
        self.rank, self.world_size = context.get_world_rank(), context.get_world_size()
        has_gpu = ray.get_gpu_ids() and torch.cuda.is_available()
        self.device = ray.train.torch.get_device() if has_gpu else torch.device("cpu")
        self.cpus = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
        self.on_saved: Callable[[int], None] = lambda step: None
        self._had_notice = False

    def emit(self, event: Event) -> None:
        if self.rank == 0 and isinstance(event, Notice):
            print(event.text)
        if isinstance(event, Saved):
            self.on_saved(event.final_step)

    def report(self, metrics: dict[str, float], checkpoint_name: str, files: Path | None) -> None:
        if files is None:
            self.mark(None)
        checkpoint = ray.train.Checkpoint.from_directory(files) if files else None
        ray.train.report(metrics, checkpoint=checkpoint, checkpoint_dir_name=self.checkpoint_prefix + checkpoint_name)
        # `report` returns before Ray has recorded the checkpoint, and Ray leaves its files in the page cache.
        stored = ray.train.get_all_reported_checkpoints(consistency_mode=ray.train.CheckpointConsistencyMode.COMMITTED)
        if files:
            RunFolder(stored[-1].checkpoint.path, stored[-1].checkpoint.filesystem).sync()

    def should_stop(self) -> bool:
        return False

    def is_preempted(self) -> bool:
        if not ray_features.has(ray_features.PREEMPTION_NOTICES, ray.__version__):
            return False
        self.mark(None)
        had_notice, self._had_notice = self._had_notice, ray.train.get_preemption_info() is not None
        if self._had_notice and not had_notice:
            self.emit(Notice("A machine is about to be taken away; saving now. The run goes on by itself."))
        return self._had_notice and not had_notice


class _LaunchedWorker(_RayWorker):
    """Under our driver, which gives each start its own folder below `checkpoints/`."""

    manages_checkpoints = True
    checkpoint_prefix = ""

    def __init__(self, mailbox: ActorHandle) -> None:
        super().__init__()
        self.heartbeat = Heartbeat(mailbox, self)

    def emit(self, event: Event) -> None:
        if self.rank == 0:
            self.heartbeat.send(event)

    def should_stop(self) -> bool:
        return self.heartbeat.stop_requested


class _NoticeHandler(logging.Handler):
    def __init__(self, worker: Worker) -> None:
        super().__init__(logging.WARNING)
        self._worker, self._said = worker, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            self._worker.emit(Notice(text))


def train_in_own_trainer(build_task: BuildTask, config: dict[str, Any]) -> None:
    """With no driver of ours, rank 0 resolves the job and holds the run folder."""
    require_usable_gpu()
    # Ray has changed the working directory; PWD is still where Ray was started.
    worker, task, opened = _RayWorker(), build_task(config, Path(os.environ.get("PWD", "."))), None
    if storage := ray_compat.trainer_storage():
        run = RunFolder(storage[0], buckets.with_gcs_folders(storage[1]))
    else:
        run = RunFolder.at(task.job.run.storage).child(ray.train.get_context().get_experiment_name())
    with ExitStack() as stack:
        if worker.rank == 0:
            if (kept := in_stored_reading(config, run)) is not config:
                task = build_task(kept, Path(os.environ.get("PWD", ".")))
            task = resolve_job(task)
            stack.enter_context(locked(run))
            opened = open_run(task, run)
            worker.on_saved = stack.enter_context(forwarding(task.job, run))
        if job := worker.from_rank_zero(opened.job if opened else None):
            train(build_task(job), worker, run)


def train_under_our_driver(
    task: TaskParts, run: RunFolder, mailbox: ActorHandle, callbacks: Sequence[Callback]
) -> None:
    """For a resolved job, whose run folder the driver holds."""
    worker = _LaunchedWorker(mailbox)
    try:
        logging.getLogger(buckets.__name__).addHandler(_NoticeHandler(worker))
        if problem := problem_here(run, STATUS_FILE, task.job.data.root):
            raise InputError(problem)
        require_usable_gpu()
        train(task, worker, run, callbacks)
        worker.heartbeat.send(Workers.RETURNED)
    except Exception as error:
        # Once a worker is lost, Ray takes the process group away from the others, whatever they are doing.
        if is_lost_machine(error) or isinstance(error, ray.exceptions.RayError) or not dist.is_initialized():
            raise
        worker.heartbeat.send(Fault(explain_fault(error, task.job), whole_traceback(error)))
    finally:
        worker.heartbeat.close()
