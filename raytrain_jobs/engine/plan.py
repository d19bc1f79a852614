"""Which samples each micro-batch holds, and which worker runs it."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raytrain_jobs.config.job import Job
from raytrain_jobs.engine.seeding import Purpose, derive_seed
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import InputError


@dataclass(frozen=True)
class Plan:
    job: Job
    sample_count: int
    samples_per_micro_batch: int

    @classmethod
    def of(cls, task: Task) -> "Plan":
        return cls(task.job, len(task.training_samples().names), task.samples_per_micro_batch)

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
    batches = (
        f"train.batch_size {job.train.batch_size} / train.micro_batch_size {job.micro_batch_size} "
        f"gives {job.micro_batches} micro-batches a step"
    )
    if workers > job.micro_batches:
        raise InputError(
            f"run.workers is {workers}, but {batches}; use at most {job.micro_batches} workers, "
            "raise train.batch_size or lower train.micro_batch_size."
        )
    if job.synchronises_norm() and job.micro_batches % max(workers, 1):
        raise InputError(f"model.norm is sync and {batches}; set run.workers to a number that divides that.")
