"""Which samples each micro-batch holds, and their random draws.

All follow from the seed and a position in the run, never from a worker, so resuming replays nothing.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from raytrain_jobs.config.job import Job
from raytrain_jobs.engine.sample_weights import sample_weights
from raytrain_jobs.engine.task import Samples, TaskParts
from raytrain_jobs.errors import InputError


class Purpose(IntEnum):
    """Stored runs depend on these numbers."""

    WEIGHTS = 0
    ORDER = 1
    SAMPLE = 2
    FORWARD = 3
    ADAPT = 4
    SCORING = 5
    UPDATE = 6
    SCHEDULE = 7
    CALLBACK = 8
    DATA = 9


def derive_seed(seed: int, purpose: Purpose, *position: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(purpose, *position)).generate_state(1)[0])


def seed_generators(seed: int, purpose: Purpose, *position: int, device: torch.device | None = None) -> None:
    derived = derive_seed(seed, purpose, *position)
    torch.default_generator.manual_seed(derived)
    np.random.seed(derived)
    random.seed(derived)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(derived)


@dataclass(frozen=True)
class HostGenerators:
    """The state of the global generators of torch, NumPy and Python."""

    of_torch: np.ndarray
    of_numpy: Any
    of_python: Any

    @classmethod
    def now(cls) -> "HostGenerators":
        return cls(torch.get_rng_state().numpy(), np.random.get_state(), random.getstate())

    def restore(self) -> None:
        torch.set_rng_state(torch.from_numpy(self.of_torch))
        np.random.set_state(self.of_numpy)
        random.setstate(self.of_python)


@contextmanager
def restored_generators(device: torch.device) -> Iterator[None]:
    """Leaves the calling program's random state as it was."""
    before = HostGenerators.now()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        before.restore()


@contextmanager
def same_draws(seed: int) -> Iterator[None]:
    """For the user's code that every process runs for itself, and that may draw, as `random_split` does."""
    with restored_generators(torch.device("cpu")):
        seed_generators(seed, Purpose.DATA)
        yield


@dataclass(frozen=True)
class Plan:
    """Which samples each micro-batch of each step has. It depends on the seed, and never on the workers."""

    job: Job
    sample_count: int
    samples_per_micro_batch: int
    samples: Samples | None = field(default=None, compare=False)

    @classmethod
    def of(cls, task: TaskParts) -> "Plan":
        samples = task.data.training_samples()
        return cls(task.job, len(samples.names), task.data.samples_per_micro_batch, samples)

    @cached_property
    def cumulative_weights(self) -> np.ndarray | None:
        """Where samples are drawn by weight. It ends at 1."""
        with same_draws(self.job.seed):
            weights = sample_weights(self.job, self.samples) if self.samples else None
        return None if weights is None else (sums := weights.cumsum()) / sums[-1]

    @cached_property
    def _in_blocks(self) -> "_BlockOrder | None":
        if not (window := self.job.train.shuffle_blocks) or self.samples is None:
            return None
        if (sizes := self.samples.blocks) is None or self.cumulative_weights is not None:
            problem = "have no blocks, as those in shards do" if sizes is None else "are drawn by weight"
            raise InputError(f"train.shuffle_blocks is {window}, but these samples {problem}; remove it.")
        if sum(sizes) != self.sample_count or min(sizes) < 1:
            raise InputError(f"The task's blocks must each hold a sample or more, and together {self.sample_count}.")
        return _BlockOrder(self.job.seed, sizes, window, self.job.micro_batches)

    @property
    def samples_per_step(self) -> int:
        return self.job.micro_batches * self.samples_per_micro_batch

    @property
    def steps_per_epoch(self) -> int:
        return self.job.train.steps_per_epoch or max(1, self.sample_count // self.samples_per_step)

    @property
    def total_steps(self) -> int:
        return self.job.train.steps or (self.job.train.epochs or 0) * self.steps_per_epoch

    @property
    def steps_between_validations(self) -> int:
        return self.job.train.validate_every or self.steps_per_epoch

    def indices(self, step: int, micro_batch: int) -> list[int]:
        """Each pass is shuffled and drops its incomplete batch. A set smaller than a batch repeats.

        With weights, each sample is drawn for itself. With blocks, each micro-batch's number has its own stretch of the
        pass, so that a worker reads few blocks that another one reads too.
        """
        if self._in_blocks is None and self.cumulative_weights is not None:
            random = np.random.RandomState(derive_seed(self.job.seed, Purpose.ORDER, step))
            draws = random.random_sample(self.samples_per_step).reshape(self.job.micro_batches, -1)[micro_batch]
            return self.cumulative_weights.searchsorted(draws, side="right").tolist()
        if self._in_blocks and (steps_per_pass := self.sample_count // self.samples_per_step):
            pass_number, offset = divmod(step, steps_per_pass)
            first = (micro_batch * steps_per_pass + offset) * self.samples_per_micro_batch
            places = range(first, first + self.samples_per_micro_batch)
            return [self._in_blocks.sample_at(pass_number, place) for place in places]
        used_per_pass = self.sample_count // self.samples_per_step * self.samples_per_step or self.sample_count
        first = step * self.samples_per_step + micro_batch * self.samples_per_micro_batch
        in_passes = (divmod(place, used_per_pass) for place in range(first, first + self.samples_per_micro_batch))
        return [int(_order(self.job.seed, self.sample_count, number)[offset]) for number, offset in in_passes]


class _BlockOrder:
    """A pass shuffles the blocks, and then the samples within each window of a few blocks."""

    def __init__(self, seed: int, sizes: Sequence[int], window: int, readers: int) -> None:
        self._seed, self._sizes, self._window = seed, np.asarray(sizes), window
        self._starts = self._sizes.cumsum() - self._sizes
        self._blocks, self._samples = lru_cache(2)(self._shuffled_blocks), lru_cache(2 * readers)(self._shuffled_window)

    def sample_at(self, pass_number: int, place: int) -> int:
        starts = self._blocks(pass_number)[1]
        window = int(starts.searchsorted(place, side="right")) - 1
        return int(self._samples(pass_number, window)[place - starts[window]])

    def _shuffled_blocks(self, pass_number: int) -> tuple[np.ndarray, np.ndarray]:
        """And the place at which each window starts."""
        blocks = _order(self._seed, len(self._sizes), pass_number)
        return blocks, (self._sizes[blocks].cumsum() - self._sizes[blocks])[:: self._window].copy()

    def _shuffled_window(self, pass_number: int, window: int) -> np.ndarray:
        blocks = self._blocks(pass_number)[0][window * self._window : (window + 1) * self._window]
        samples = np.concatenate([self._starts[block] + np.arange(self._sizes[block]) for block in blocks])
        return np.random.RandomState(derive_seed(self._seed, Purpose.ORDER, pass_number, window)).permutation(samples)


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
