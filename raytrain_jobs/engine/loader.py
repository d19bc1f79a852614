"""Loads a worker's micro-batches from any step on, replaying nothing."""

import signal
from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from raytrain_jobs.engine.hardware import torch_threads
from raytrain_jobs.engine.plan import Plan, share
from raytrain_jobs.engine.seeding import Purpose, seed_generators
from raytrain_jobs.engine.task import Batch, Task
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError


class _MicroBatches(Dataset):
    def __init__(self, task: Task, plan: Plan) -> None:
        self._task, self._plan, self._samples = task, plan, task.training_samples()

    def __getitem__(self, position: tuple[int, int]) -> Batch | InputError:
        job, samples = self._task.job, []
        # Loader processes have one thread, and a sum over pixels depends on the thread count.
        with torch_threads(1) if job.train.exact else nullcontext():
            for slot, index in enumerate(self._plan.indices(*position)):
                seed_generators(job.seed, Purpose.SAMPLE, *position, slot)
                try:
                    samples.append(self._samples.load(index))
                except InputError as error:
                    return error  # DataLoader would bury the message in a traceback
            return self._task.collate(samples)


def _leave_signals_to_the_loop(number: int) -> None:
    """Schedulers signal the whole process group, and the loop needs one more batch before it saves."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)


def _unchanged(batch: Any) -> Any:
    return batch


def load_micro_batches(task: Task, plan: Plan, worker: Worker, first_step: int) -> Generator[Batch]:
    mine = share(task.job.micro_batches, worker.rank, worker.world_size)
    on_gpu = worker.device.type == "cuda"
    processes = task.job.run.loader_processes
    if processes == "auto":
        # On few cores, a loader only takes time from the model.
        processes = min(8, worker.cpus - 1 if on_gpu else worker.cpus // 4)
    task.cache_bytes //= max(1, processes)  # each process has a cache of its own
    loader = DataLoader(
        _MicroBatches(task, plan),
        sampler=((step, number) for step in range(first_step, plan.total_steps) for number in mine),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=processes,
        worker_init_fn=_leave_signals_to_the_loop,
        pin_memory=on_gpu,
        multiprocessing_context="fork" if processes else None,
    )
    for batch in loader:
        if isinstance(batch, InputError):
            raise batch
        yield batch


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {key: item if key == "meta" else to_device(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_device(item, device) for item in value]
    return value
