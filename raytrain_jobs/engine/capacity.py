"""How much of a device a job needs, and the largest micro-batch that the device holds."""

import gc
import json
import os
import time
from bisect import bisect_left
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch

from raytrain_jobs.engine.kernels import deterministic_kernels, training_kernels
from raytrain_jobs.engine.loading import load_micro_batch, samples_that_fit
from raytrain_jobs.engine.optimizers import optimized_parameters, optimizer_tensors
from raytrain_jobs.engine.profiling import chrome_trace, profiler
from raytrain_jobs.engine.sampling import Plan, Purpose, restored_generators, seed_generators
from raytrain_jobs.engine.state import TrainState
from raytrain_jobs.engine.step import Signals, Stepper
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.transfers import to_device
from raytrain_jobs.engine.worker import Worker, native_precision
from raytrain_jobs.events import Event

_USABLE_HOST_SHARE = 0.8
"""Allocators and libraries take more than the tensors' own bytes."""
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))


@dataclass(frozen=True)
class Capacity:
    """Of one worker's training steps, with the model as it starts. Validation is not part of it."""

    peak_memory_bytes: int | None
    """Of the tensors, at the job's own micro-batch size. None if that does not fit."""
    step_seconds: float | None
    """For the whole batch on this one device, without loading data. None if the job's own size does not fit."""
    largest_micro_batch_size: int | None
    """A divisor of `train.batch_size`. None if none fits."""
    is_estimate: bool
    """Whether that size is extrapolated, as on a CPU, where trying too much gets a process killed."""


def measure_capacity(task: TaskParts, device: torch.device) -> Capacity:
    """Takes a few steps of a resolved job. It writes nothing, and leaves the task and the random state as they were."""
    precision = task.job.train.precision
    task = task.with_values({"train.precision": native_precision(device) if precision == "auto" else precision})
    with ExitStack() as stack:
        stack.enter_context(restored_generators(device))
        stack.enter_context(training_kernels(device, task.job.train.exact))
        if task.job.train.exact:
            stack.enter_context(deterministic_kernels(lambda text: None))
        return _by_trying(task, device) if device.type == "cuda" else _by_extrapolating(task, device)


def _sizes(task: TaskParts) -> list[int]:
    """The micro-batch sizes that the job could have, rising. A micro-batch's views each give an equal part of it."""
    whole = task.job.train.batch_size
    divisors = (size for size in range(1, whole + 1) if whole % size == 0)
    return [size for size in divisors if size % _resized(task, size).data.samples_per_micro_batch == 0]


def _resized(task: TaskParts, size: int) -> TaskParts:
    """Two micro-batches take as much memory as any more. Compiling for each size would take minutes."""
    sizes = {"train.micro_batch_size": size, "train.batch_size": min(2 * size, task.job.train.batch_size)}
    return task.with_values(sizes | {"train.compile": False})


def _refusals_of_one_sample(task: TaskParts, own_size: int) -> tuple[type[Exception], ...]:
    """What is no fault of the job: batch norm raises it for a single value, which the job never gives it."""
    return (ValueError,) if task.job.micro_batch_size == 1 < own_size else ()


class _Alone(Worker):
    def __init__(self, device: torch.device) -> None:
        self.device, self.cpus = device, torch.get_num_threads()

    def emit(self, event: Event) -> None:
        """Nobody watches."""

    def report(self, metrics: dict[str, float], checkpoint_name: str, files: Path | None) -> None:
        """Nothing is saved."""

    def should_stop(self) -> bool:
        return False


class _Trial:
    """A new model that steps on the job's first batch."""

    def __init__(self, task: TaskParts, device: torch.device) -> None:
        self._plan, self._device, samples = Plan.of(task), device, task.data.training_samples()
        self._batches = [load_micro_batch(task, self._plan, samples, (0, n)) for n in range(task.job.micro_batches)]
        seed_generators(task.job.seed, Purpose.WEIGHTS, device=device)
        model = task.training.build_model(first_start=True).to(device)
        task.training.adapt(model, 0)
        self.state = TrainState(task, self._plan, model, device)
        self.state.is_tally_checked = True  # that check copies the model
        if self.state.scaler.is_enabled():  # a step that overflows would not make the optimiser's state
            self.state.scaler.load_state_dict(self.state.scaler.state_dict() | {"scale": 1.0})
        self._stepper = Stepper(task, self.state, _Alone(device))

    def step(self) -> float:
        """Returns its seconds."""
        started, batches = time.perf_counter(), (to_device(batch, self._device) for batch in self._batches)
        self.state.apply_schedule()
        self._stepper.take(batches, Signals())
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter() - started


def _by_trying(task: TaskParts, device: torch.device) -> Capacity:
    resident, own_size = samples_that_fit(task.data.training_samples(), device), task.job.micro_batch_size

    def take_steps(task: TaskParts, count: int) -> tuple[int, float]:
        room_for_data = torch.empty(resident.nbytes if resident else 0, dtype=torch.uint8, device=device)
        (trial := _Trial(task, device)).step()
        torch.cuda.reset_peak_memory_stats(device)  # at first, cuDNN tries kernels with all the memory there is
        seconds = min(trial.step() for _ in range(count))
        del room_for_data
        return torch.cuda.max_memory_allocated(device), seconds

    def attempt(task: TaskParts, count: int = 1) -> tuple[int, float] | None:
        measured = None
        # Above a size that works, cuDNN's and cuBLAS's own failures to allocate, and 32-bit limits, count too.
        too_large = RuntimeError if task.job.micro_batch_size > own_size else torch.OutOfMemoryError
        with suppress(too_large, *_refusals_of_one_sample(task, own_size)):
            measured = take_steps(task, count)
        gc.collect()
        torch.cuda.empty_cache()
        return measured

    sizes, own = _sizes(task), attempt(task, count=2)
    place = sizes.index(own_size)
    untried = (place + 1, len(sizes)) if own else (0, place)
    fitting = bisect_left(sizes, True, *untried, key=lambda size: attempt(_resized(task, size)) is None)
    peak, seconds = own or (None, None)
    return Capacity(peak, seconds, sizes[fitting - 1] if fitting else None, is_estimate=False)


def _by_extrapolating(task: TaskParts, device: torch.device) -> Capacity:
    """From the smallest size up to the job's own, it takes only steps that the one before shows to fit."""
    sizes, own, usable = _sizes(task), task.job.micro_batch_size, _USABLE_HOST_SHARE * available_host_bytes()
    size = sizes[0]
    while True:
        try:
            peak, fixed = _host_bytes(resized := _resized(task, size), device)
        except _refusals_of_one_sample(resized, own):
            size = (sizes := sizes[1:])[0]
            continue
        # All that is not known to be fixed counts as growing with the size, which errs on the safe side.
        fitting = [other for other in sizes if fixed + max(0, peak - fixed) * other / size <= usable]
        if not (larger := [other for other in fitting if size < other <= own]):
            break
        size = larger[-1]
    largest = max(fitting, default=None)
    if size < own or own not in fitting:
        return Capacity(None, None, largest, is_estimate=True)
    trial = _Trial(task, device)
    return Capacity(peak, min(trial.step() for _ in range(2)), largest, is_estimate=True)


def _host_bytes(task: TaskParts, device: torch.device) -> tuple[int, int]:
    """The peak of the tensors' memory, and its part for weights, gradients and the optimiser's state."""
    gc.collect()  # the profiler warns of memory that is freed under it and was taken before
    with profiler(device, profile_memory=True) as traced:
        trial = _Trial(task, device)
        for _ in range(2):  # the second has the optimiser's state from its start
            trial.step()
    events = [event for event in json.loads(chrome_trace(traced))["traceEvents"] if event.get("name") == "[memory]"]
    changes = (event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"]))
    state = trial.state
    copies = 1 if state.average is None else 2
    weights = copies * sum(value.nbytes for value in state.model.state_dict().values())
    gradients = sum(parameter.nbytes for parameter in optimized_parameters(state.optimizer))
    slots = sum(value.nbytes for value in optimizer_tensors(state.optimizer, state.model).values())
    return max(accumulate(changes, initial=0)), weights + gradients + slots


def available_host_bytes() -> int:
    """What this process can take before the machine, or its container, runs out."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, KeyError):
        found.append(1024 * _numbers(Path("/proc/meminfo"))["MemAvailable:"])
    for limit, statistics, used in _CGROUP_FILES:
        with suppress(OSError, KeyError, ValueError):  # no limit reads "max"
            found.append(int((_CGROUP / limit).read_text()) - _numbers(_CGROUP / statistics)[used])
    return min(found)


def _numbers(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
