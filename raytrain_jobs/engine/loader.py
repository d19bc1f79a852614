"""Loads a worker's micro-batches from any step on, replaying nothing."""

import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from raytrain_jobs.engine.hardware import torch_threads
from raytrain_jobs.engine.plan import Plan, share
from raytrain_jobs.engine.seeding import Purpose, seed_generators
from raytrain_jobs.engine.task import Batch, Task
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError


class _MicroBatches(Dataset):
    def __init__(self, task: Task, plan: Plan) -> None:
        self._task, self._plan, self._samples = task, plan, task.training_samples()
        self._can_send = False

    def __getitem__(self, position: tuple[int, int]) -> Batch | Exception:
        if get_worker_info() is None:
            return self._load(position)
        try:
            batch = self._load(position)
            if not self._can_send:
                _require_picklable(batch)
                self._can_send = True
            return batch
        except Exception as error:  # DataLoader would change its type, and bury the message in a traceback
            return _for_another_process(error)

    def _load(self, position: tuple[int, int]) -> Batch:
        job, samples = self._task.job, []
        # Loader processes have one thread, and a sum over pixels depends on the thread count.
        with torch_threads(1) if job.train.exact else nullcontext():
            for slot, index in enumerate(self._plan.indices(*position)):
                seed_generators(job.seed, Purpose.SAMPLE, *position, slot)
                try:
                    samples.append(self._samples.load(index))
                except Exception as error:
                    if not isinstance(error, InputError):  # which names its file itself
                        error.add_note(f"It happened while loading the sample {self._samples.names[index]}.")
                    raise
            return self._task.collate(samples)


def _require_picklable(batch: Batch) -> None:
    """DataLoader would wait for ever for a batch that it cannot send."""
    try:
        pickle.dumps(batch)
    except Exception as error:
        raise InputError(
            f"A batch cannot be sent from a loader process ({error}); keep to tensors and plain values in samples, "
            "or set run.loader_processes=0."
        ) from error


def _for_another_process(error: Exception) -> Exception:
    """Pickling drops the traceback, so its frames go along as `remote_frames`."""
    try:
        sent = pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
        sent.__notes__ = getattr(error, "__notes__", [])
    sent.remote_frames = traceback.extract_tb(error.__traceback__)
    return sent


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
    others = set(multiprocessing.active_children())
    batches = iter(loader)
    loaders = set(multiprocessing.active_children()) - others
    try:
        for batch in batches:
            if isinstance(batch, Exception):
                raise batch
            yield batch
    except BaseException as error:
        if processes:
            traceback.clear_frames(error.__traceback__)  # they would keep the iterator alive
        raise
    finally:
        del batches  # which asks its processes to end, and then sends the SIGTERM that they ignore
        for process in loaders:
            process.kill()


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {key: item if key == "meta" else to_device(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_device(item, device) for item in value]
    return value
