"""Which samples each micro-batch holds, their random draws, and their loading.

All follow from the seed and a position in the run, never from a worker, so resuming replays nothing.
"""

import multiprocessing
import pickle
import random
import signal
import traceback
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from raytrain_jobs.config.job import Job
from raytrain_jobs.engine.task import Batch, TaskParts
from raytrain_jobs.engine.worker import Worker, torch_threads
from raytrain_jobs.errors import InputError, explained


class Purpose(IntEnum):
    """Stored runs depend on these numbers."""

    WEIGHTS = 0
    ORDER = 1
    SAMPLE = 2
    FORWARD = 3
    ADAPT = 4
    SCORING = 5


def derive_seed(seed: int, purpose: Purpose, *position: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(purpose, *position)).generate_state(1)[0])


def seed_generators(seed: int, purpose: Purpose, *position: int, device: torch.device | None = None) -> None:
    derived = derive_seed(seed, purpose, *position)
    torch.default_generator.manual_seed(derived)
    np.random.seed(derived)
    random.seed(derived)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(derived)


@contextmanager
def restored_generators(device: torch.device) -> Iterator[None]:
    """Leaves the calling program's random state as it was."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@dataclass(frozen=True)
class Plan:
    """Which samples each micro-batch of each step has. It depends on the seed, and never on the workers."""

    job: Job
    sample_count: int
    samples_per_micro_batch: int

    @classmethod
    def of(cls, task: TaskParts) -> "Plan":
        return cls(task.job, len(task.data.training_samples().names), task.data.samples_per_micro_batch)

    @property
    def samples_per_step(self) -> int:
        return self.job.micro_batches * self.samples_per_micro_batch

    @property
    def steps_per_epoch(self) -> int:
        return self.job.train.steps_per_epoch or max(1, self.sample_count // self.samples_per_step)

    @property
    def total_steps(self) -> int:
        return self.job.train.steps or (self.job.train.epochs or 0) * self.steps_per_epoch

    def indices(self, step: int, micro_batch: int) -> list[int]:
        """Each pass is shuffled and drops its incomplete batch. A set smaller than a batch repeats."""
        used_per_pass = self.sample_count // self.samples_per_step * self.samples_per_step or self.sample_count
        first = step * self.samples_per_step + micro_batch * self.samples_per_micro_batch
        places = (divmod(place, used_per_pass) for place in range(first, first + self.samples_per_micro_batch))
        return [int(_order(self.job.seed, self.sample_count, number)[offset]) for number, offset in places]


@lru_cache(maxsize=2)
def _order(seed: int, sample_count: int, pass_number: int) -> np.ndarray:
    # NumPy keeps RandomState's stream the same in every release.
    return np.random.RandomState(derive_seed(seed, Purpose.ORDER, pass_number)).permutation(sample_count)


def share(count: int, rank: int, world_size: int) -> range:
    """A worker's part of `count` things: consecutive, in rank order, and as even as can be."""
    return range(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


def check_worker_count(job: Job, workers: int) -> None:
    sizes = f"train.batch_size {job.train.batch_size} / train.micro_batch_size {job.micro_batch_size}"
    batches = f"{sizes} gives {job.micro_batches} micro-batches a step"
    if workers > job.micro_batches:
        fix = f"use at most {job.micro_batches} workers, raise train.batch_size or lower train.micro_batch_size"
        raise InputError(f"run.workers is {workers}, but {batches}; {fix}.")
    if job.synchronises_norm() and job.micro_batches % max(workers, 1):
        raise InputError(f"model.norm is sync and {batches}; set run.workers to a number that divides that.")


class _MicroBatches(Dataset):
    def __init__(self, task: TaskParts, plan: Plan) -> None:
        self._task, self._plan, self._samples = task, plan, task.data.training_samples()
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
            return self._task.data.collate(samples)


def _require_picklable(batch: Batch) -> None:
    """DataLoader would wait for ever for a batch that it cannot send."""
    fix = "keep to tensors and plain values in samples, or set run.loader_processes=0"
    with explained(Exception, "A batch cannot be sent from a loader process", fix):
        pickle.dumps(batch)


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


def load_micro_batches(task: TaskParts, plan: Plan, worker: Worker, first_step: int) -> Generator[Batch]:
    """This rank's micro-batches, from `first_step` to the end of the run."""
    mine = share(task.job.micro_batches, worker.rank, worker.world_size)
    on_gpu = worker.device.type == "cuda"
    processes = task.job.run.loader_processes
    if processes == "auto":
        # On few cores, a loader only takes time from the model.
        processes = min(8, worker.cpus - 1 if on_gpu else worker.cpus // 4)
    loader = DataLoader(
        _MicroBatches(task, plan),
        sampler=((step, number) for step in range(first_step, plan.total_steps) for number in mine),
        batch_size=None,
        collate_fn=lambda batch: batch,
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
