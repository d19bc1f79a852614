"""Loads batches, ahead in loader processes where there are any, and brings them to the device."""

import multiprocessing
import pickle
import shutil
import signal
import socket
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from raytrain_jobs.config.job import Job
from raytrain_jobs.engine.prefetch import prefetching
from raytrain_jobs.engine.sampling import Plan, Purpose, seed_generators, share
from raytrain_jobs.engine.task import Batch, DeviceSamples, Samples, TaskParts
from raytrain_jobs.engine.transfers import copied_ahead, to_device
from raytrain_jobs.engine.worker import Worker, free_gpu_bytes, torch_threads
from raytrain_jobs.errors import InputError, explained

T = TypeVar("T")
_MOST_AUTO_PROCESSES = 8
_GPU_SHARE_FOR_DATA = 0.25
_SHARED_MEMORY_SIGNS = ("</torch_", "out of shared memory")  # torch's name for its files, and its word on a bus error


def loader_processes(job: Job, device: torch.device, cpus: int) -> int:
    if job.run.loader_processes != "auto":
        return job.run.loader_processes
    if multiprocessing.current_process().daemon:  # as in a multiprocessing.Pool, which may start no process
        return 0
    # On few cores, a loader only takes time from the model.
    return min(_MOST_AUTO_PROCESSES, cpus - 1 if device.type == "cuda" else cpus // 4)


def uses_streams(device: torch.device, processes: int) -> bool:
    """Only pinned memory can be copied during compute, and only a loader with processes pins it in the background."""
    return device.type == "cuda" and processes > 0 and torch.accelerator.is_available()


def loading_threads(job: Job) -> AbstractContextManager[None]:
    """Loader processes have one thread, and a sum over pixels depends on the thread count."""
    return torch_threads(1) if job.train.exact else nullcontext()


class TrainingLoader:
    """A rank's micro-batches. All workers make theirs together."""

    def __init__(self, task: TaskParts, plan: Plan, worker: Worker) -> None:
        self._task, self._worker, self._plan = task, worker, plan
        self.processes = loader_processes(task.job, worker.device, worker.cpus)
        self.samples = task.data.training_samples()
        plan.indices(0, 0)  # which gets the sample weights, once for all loader processes
        if cache := self.samples.cache:
            cache.join(worker.gather(cache.address))
        self._workers_here = worker.gather(node := socket.gethostname()).count(node) if self.samples.files else 1

    def batches(self, first_step: int) -> Generator[Batch]:
        """On the device, from `first_step` to the end of the run."""
        worker, samples = self._worker, self.samples
        if resident := samples_that_fit(samples, worker.device):
            resident.fill(worker.device, worker.cpus, lambda name: worker.mark(f"copying {name} to the device"))
            samples = replace(samples, load=resident.load)
        mine = share(self._task.job.micro_batches, worker.rank, worker.world_size)
        steps = range(first_step, self._plan.total_steps)
        positions = ((step, number) for step in steps for number in mine)
        coming = (self._plan.indices(step, number) for step in steps for number in mine)
        load = partial(load_micro_batch, self._task, self._plan, samples)
        with (
            prefetching(samples, coming, self._workers_here) as count_batch,
            closing(load_ahead(load, positions, self.processes, worker.device)) as batches,
        ):
            for batch in batches:
                if isinstance(batch, Exception):
                    raise batch
                count_batch()
                yield resident.gather(batch) if resident else batch


def samples_that_fit(samples: Samples, device: torch.device) -> DeviceSamples | None:
    if device.type != "cuda" or samples.on_device is None:
        return None
    return samples.on_device if samples.on_device.nbytes <= _GPU_SHARE_FOR_DATA * free_gpu_bytes(device) else None


def load_micro_batch(task: TaskParts, plan: Plan, samples: Samples, position: tuple[int, int]) -> Batch:
    """`position` is the step and the micro-batch's number."""
    loaded = []
    with loading_threads(task.job):
        for slot, index in enumerate(plan.indices(*position)):
            seed_generators(task.job.seed, Purpose.SAMPLE, *position, slot)
            try:
                loaded.append(samples.load(index))
            except Exception as error:
                if not isinstance(error, InputError):  # which names its file itself
                    error.add_note(f"It happened while loading the sample {samples.names[index]}.")
                raise
        return task.data.collate(loaded)


def load_ahead(
    load: Callable[[T], Batch], positions: Iterable[T], processes: int, device: torch.device
) -> Generator[Batch | Exception]:
    """The batch for each position, on the device. What goes wrong in a loader process comes in its batch's place."""
    if not processes:
        yield from (to_device(load(position), device) for position in positions)
        return
    overlaps = uses_streams(device, processes)
    with closing(_from_processes(load, positions, processes, pinned=overlaps)) as batches:
        yield from copied_ahead(batches, device) if overlaps else (to_device(batch, device) for batch in batches)


def _from_processes(
    load: Callable[[T], Batch], positions: Iterable[T], processes: int, pinned: bool
) -> Generator[Batch | Exception]:
    loader = DataLoader(
        _InLoaderProcess(load),
        sampler=positions,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=processes,
        worker_init_fn=_leave_signals_to_the_loop,
        pin_memory=pinned,
        multiprocessing_context="fork",
    )
    others = set(multiprocessing.active_children())
    batches: Iterator[Batch | Exception] = iter(loader)
    loaders = set(multiprocessing.active_children()) - others
    try:
        yield from batches
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they would keep the iterator alive
        if _lacks_shared_memory(error):
            raise _shared_memory_error() from error
        raise
    finally:
        del batches  # which asks its processes to end, and then sends the SIGTERM that they ignore
        for process in loaders:
            process.kill()


class _InLoaderProcess(Dataset):
    def __init__(self, load: Callable[[Any], Batch]) -> None:
        self._load = load

    def __getitem__(self, position: object) -> object:
        try:
            return _Pickled(self._load(position))
        except Exception as error:  # DataLoader would change its type, and bury the message in a traceback
            return _shared_memory_error() if _lacks_shared_memory(error) else _for_another_process(error)


class _Pickled:
    """Arrives as the batch itself. DataLoader pickles on a thread, and waits for ever for a batch that fails there."""

    def __init__(self, batch: Batch) -> None:
        fix = "keep to tensors and plain values in samples, or set run.loader_processes=0"
        with explained(Exception, "A batch cannot be sent from a loader process", fix):
            self._content = bytes(ForkingPickler.dumps(batch))

    def __reduce__(self) -> tuple[Callable[[bytes], Any], Sequence[bytes]]:
        return pickle.loads, (self._content,)


def _lacks_shared_memory(error: BaseException) -> bool:
    return any(sign in str(error) for sign in _SHARED_MEMORY_SIGNS) and "open files" not in str(error)


def _shared_memory_error() -> InputError:
    size = shutil.disk_usage("/dev/shm").total / 2**20
    return InputError(
        f"/dev/shm has {size:,.0f} MiB, and no room for the batches of the loader processes; enlarge it "
        "(docker run --shm-size=8g, or on Kubernetes an emptyDir with medium: Memory), or set run.loader_processes=0."
    )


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
