"""Rank 0's account of its time: the totals for the report, a word on waiting for data, and `run.profile`'s trace."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch.profiler import ProfilerActivity, profile, record_function, supported_activities

from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.loading import TrainingLoader
from raytrain_jobs.engine.step import StepOutcome
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.events import Notice
from raytrain_jobs.run_files import PROFILE
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.scratch import scratch_folder
from raytrain_jobs.storage.timing import Timing, read_timing

_WARM_UP_STEPS, _TRACED_STEPS = 10, 5
_SETTLING_SECONDS = 60


class TimeAccount(Callback):
    def __init__(self, loader: TrainingLoader, worker: Worker, run: RunFolder, is_resumed: bool) -> None:
        self._loader, self._worker = loader, worker
        self._earlier, self._timing = read_timing(run) if is_resumed and worker.rank == 0 else Timing(), Timing()
        self._is_warm = self._has_warned = False

    def after_step(self, outcome: StepOutcome, lr: float, seconds: float, means: dict[str, float] | None) -> None:
        timing = self._timing
        if self._is_warm:
            timing.steps += 1
            timing.data += outcome.data_seconds
            timing.gradient_sync += outcome.sync_seconds
            timing.compute += max(0.0, seconds - outcome.data_seconds - outcome.sync_seconds)
        self._is_warm = True
        if means is not None and timing.total >= _SETTLING_SECONDS:
            self.warn_if_starved()

    @contextmanager
    def spent_on(self, part: Literal["validation", "saving"]) -> Iterator[None]:
        started = time.perf_counter()
        with record_function(part):
            yield
        setattr(self._timing, part, getattr(self._timing, part) + time.perf_counter() - started)

    @property
    def so_far(self) -> Timing:
        return self._earlier + self._timing

    def warn_if_starved(self) -> None:
        if self._has_warned or not self._timing.is_starved:
            return
        self._has_warned, cache, cpus = True, self._loader.samples.cache, self._worker.cpus
        processes = self._loader.processes
        fix = f"raise run.loader_processes (now {processes})"
        if processes >= cpus:
            fix = f"raise run.cpus (now {cpus}), so that each of run.loader_processes (now {processes}) has a core"
        elif processes == cpus - 1:
            fix += f", and run.cpus (now {cpus}) so that each has a core"
        if cache and cache.has_overflowed:
            fix = f"raise run.cache_mb, which the decoded images do not fit, or {fix}"
        share = self._timing.data / self._timing.total
        self._worker.emit(Notice(f"The run has waited for data {share:.0%} of the time; {fix}."))


def profiler(device: torch.device, **options: Any) -> profile:
    if device.type == "cuda":
        return profile(activities=supported_activities(), **options)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints an error about the GPU that is not there
    return profile(activities=[ProfilerActivity.CPU], **options)


def chrome_trace(traced: profile) -> bytes:
    with scratch_folder() as staging:
        traced.export_chrome_trace(str(file := staging / "trace.json"))
        return file.read_bytes()


def steps_to_trace(choice: bool | list[int], done: int, total: int) -> range:
    """Of the steps that are left, counted from 1. A short run's warm-up is cut short."""
    if isinstance(choice, list):
        return range(max(choice[0], done + 1), min(choice[1], total) + 1)
    last = min(done + _WARM_UP_STEPS + _TRACED_STEPS, total)
    return range(max(done, last - _TRACED_STEPS) + 1, last + 1) if choice else range(0)


class Tracer(Callback):
    """Writes a torch.profiler trace of these steps, or of as many as are taken before `close`."""

    def __init__(self, steps: range, worker: Worker, run: RunFolder) -> None:
        self._steps, self._worker, self._run = steps, worker, run
        self._profile: profile | None = None
        self._step = 0

    def before_step(self, step: int, worker: Worker) -> None:
        self._step = step + 1
        if self._steps and self._step == self._steps.start:
            self._profile = profiler(worker.device, record_shapes=True)
            self._profile.start()

    def after_step(self, outcome: StepOutcome, lr: float, seconds: float, means: dict[str, float] | None) -> None:
        if self._step + 1 == self._steps.stop:
            self.close()

    def close(self) -> None:
        traced, self._profile = self._profile, None
        if traced is None:
            return
        self._worker.mark("writing the profiler's trace")
        traced.stop()
        name = f"{PROFILE}/steps-{self._steps.start}-{self._step}.pt.trace.json"
        self._run.write(name, chrome_trace(traced))
        self._worker.emit(Notice(f"The profiler's trace is {self._run.child(name).location}; open it in Perfetto."))
