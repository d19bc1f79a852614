"""The loop inside a TorchTrainer's worker: ours, or a user's own."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import check_job
from raytrain_jobs.engine.events import Event, Notice, Saved
from raytrain_jobs.engine.loop import train
from raytrain_jobs.engine.opening import open_run, resolve_job
from raytrain_jobs.engine.task import Task
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.faults import explain_fault, is_lost_machine, whole_traceback
from raytrain_jobs.runtime.ray_liveness import Fault, Heartbeat
from raytrain_jobs.runtime.ray_probe import problem_here
from raytrain_jobs.storage import buckets
from raytrain_jobs.storage.checkpoints import CHECKPOINTS
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.storage.status import STATUS_FILE
from raytrain_jobs.storage.trackers.forwarding import forwarding


@dataclass(frozen=True)
class Launch:
    """What our own driver hands its workers beside the job."""

    run: RunFolder
    mailbox: Any


_launch: ContextVar[Launch | None] = ContextVar("launch", default=None)


def run_launched(loop: Callable[[dict[str, Any]], None], launch: Launch, config: dict[str, Any]) -> None:
    _launch.set(launch)
    loop(config)


class _RayWorker(Worker):
    """Under a user's own TorchTrainer, whose CheckpointConfig decides which checkpoints stay."""

    manages_checkpoints = False
    checkpoint_prefix = f"{CHECKPOINTS}/ray/"

    def __init__(self) -> None:
        context = ray.train.get_context()
        self.rank, self.world_size = context.get_world_rank(), context.get_world_size()
        self.device = ray.train.torch.get_device() if ray.get_gpu_ids() else torch.device("cpu")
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
        ray.train.report(
            metrics,
            checkpoint=ray.train.Checkpoint.from_directory(files) if files else None,
            checkpoint_dir_name=self.checkpoint_prefix + checkpoint_name,
        )
        # `report` returns before Ray has recorded the checkpoint, and Ray leaves its files in the page cache.
        stored = ray.train.get_all_reported_checkpoints(consistency_mode=ray.train.CheckpointConsistencyMode.COMMITTED)
        if files:
            RunFolder(stored[-1].checkpoint.path, stored[-1].checkpoint.filesystem).sync()

    def should_stop(self) -> bool:
        return False

    def is_preempted(self) -> bool:
        self.mark(None)
        had_notice, self._had_notice = self._had_notice, ray.train.get_preemption_info() is not None
        if self._had_notice and not had_notice:
            self.emit(Notice("A machine is about to be taken away; saving now. The run goes on by itself."))
        return self._had_notice and not had_notice


class _LaunchedWorker(_RayWorker):
    """Under our driver, which gives each start its own folder below `checkpoints/`."""

    manages_checkpoints = True
    checkpoint_prefix = ""

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.heartbeat = Heartbeat(launch.mailbox, self)

    def emit(self, event: Event) -> None:
        if self.rank == 0:
            self.heartbeat.outbox.append(event)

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


def train_on_ray_worker(task_type: type[Task], config: dict[str, Any]) -> None:
    launch = _launch.get()
    if launch is None:
        _train_in_own_trainer(task_type, config)
    else:
        _train_launched(task_type(check_job(task_type.job_type, config)), launch)


def _train_in_own_trainer(task_type: type[Task], config: dict[str, Any]) -> None:
    worker, storage = _RayWorker(), ray.train.get_context().get_storage()
    run = RunFolder(storage.experiment_fs_path, buckets.with_gcs_folders(storage.storage_filesystem))
    # Ray has changed the working directory; PWD is still where Ray was started.
    task = task_type(check_job(task_type.job_type, config, base=Path(os.environ.get("PWD", "."))))
    resolved: Job | None = None
    with ExitStack() as stack:
        if worker.rank == 0:
            resolve_job(task)
            stack.enter_context(locked(run))
            resolved = task.job if open_run(task, run) else None
            worker.on_saved = stack.enter_context(forwarding(task.job, run))
        if resolved := worker.from_rank_zero(resolved):
            train(task_type(resolved), worker, run)


def _train_launched(task: Task, launch: Launch) -> None:
    worker = _LaunchedWorker(launch)
    try:
        logging.getLogger(buckets.__name__).addHandler(_NoticeHandler(worker))
        if problem := problem_here(launch.run, STATUS_FILE, task.job.data.root):
            raise InputError(problem)
        train(task, worker, launch.run)
    except Exception as error:
        if is_lost_machine(error) or isinstance(error, ray.exceptions.RayError):
            raise
        worker.heartbeat.outbox.append(Fault(explain_fault(error, task.job), whole_traceback(error)))
    finally:
        worker.heartbeat.close()
