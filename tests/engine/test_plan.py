"""Seeded property tests of who trains on what, and when."""

import random
from collections import Counter

import pytest

from raytrain_jobs.config.loading import check_job
from raytrain_jobs.engine.sampling import Plan, share
from tests.toy import ToyJob


@pytest.mark.parametrize("seed", range(40))
def test_the_samples_of_a_step_depend_on_neither_workers_nor_resume_point(seed):
    draw = random.Random(seed)
    size, micro_batches, count = draw.randint(1, 5), draw.randint(1, 7), draw.randint(1, 90)
    train = {"batch_size": size * micro_batches, "micro_batch_size": size, "epochs": 4}
    plan = Plan(
        check_job(ToyJob, {"name": "a", "task": "toy", "seed": seed, "data": {"root": "."}, "train": train}),
        count,
        size,
    )

    def samples(step, workers):
        parts = [share(micro_batches, rank, workers) for rank in range(workers)]
        assert max(map(len, parts)) - min(map(len, parts)) <= 1
        return [index for part in parts for number in part for index in plan.indices(step, number)]

    unbroken = [samples(step, 1) for step in range(plan.total_steps)]
    for step in draw.sample(range(plan.total_steps), 4):
        assert samples(step, draw.randint(1, micro_batches)) == unbroken[step]

    batch = size * micro_batches
    assert all(len(step) == batch and set(step) <= set(range(count)) for step in unbroken)
    if count >= batch:
        assert plan.steps_per_epoch == count // batch
        epochs = [sum(unbroken[start:][: count // batch], []) for start in range(0, len(unbroken), count // batch)]  # noqa: RUF017
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
        assert count < 8 or len(set(map(tuple, epochs))) > 1
    else:
        uses = Counter(index for step in unbroken for index in step)
        assert len(uses) == count
        assert max(uses.values()) - min(uses.values()) <= 1


@pytest.mark.parametrize("count", range(7))
@pytest.mark.parametrize("workers", range(1, 6))
def test_each_validation_sample_goes_to_one_worker(count, workers):
    assert [index for rank in range(workers) for index in share(count, rank, workers)] == list(range(count))
