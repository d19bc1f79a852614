"""Seeded property tests of who trains on what, and when."""

import random
from collections import Counter

import pytest

from raytrain_jobs.config.loading import check_job
from raytrain_jobs.engine.sampling import Plan, share
from raytrain_jobs.engine.task import Samples
from raytrain_jobs.errors import InputError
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


def block_plan(sizes, window, seed=0):
    train = {"batch_size": 6, "micro_batch_size": 2, "epochs": 2, "shuffle_blocks": window}
    job = check_job(ToyJob, {"name": "a", "task": "toy", "seed": seed, "data": {"root": "."}, "train": train})
    count = sum(sizes or [12])
    return Plan(job, count, 2, Samples(range(count), None, blocks=sizes))


@pytest.mark.parametrize("seed", range(20))
def test_the_order_in_blocks_repeats_no_sample_and_keeps_few_blocks_open(seed):
    draw = random.Random(seed)
    sizes, window = [draw.randint(1, 12) for _ in range(draw.randint(8, 40))], draw.randint(1, 4)
    plan, block_of = block_plan(sizes, window, seed), [block for block, size in enumerate(sizes) for _ in range(size)]
    steps, passes = plan.steps_per_epoch, []
    for first in (0, steps):
        readers = [[one for step in range(steps) for one in plan.indices(first + step, number)] for number in range(3)]
        passes.append([one for reader in readers for one in reader])
        assert len(set(passes[-1])) == 6 * steps > sum(sizes) - 6
        for blocks in ([block_of[one] for one in reader] for reader in readers):
            assert max(len({*blocks[:place]} & {*blocks[place:]}) for place in range(len(blocks))) <= window
    assert passes[0] != passes[1]
    step = draw.randrange(2 * steps)
    assert block_plan(sizes, window, seed).indices(step, 2) == plan.indices(step, 2)


def test_stored_runs_keep_their_order_in_blocks():
    assert [block_plan([4, 3, 5, 6], 2).indices(step, 1) for step in range(4)] == [[10, 1], [2, 14], [5, 12], [10, 8]]


def test_an_order_in_blocks_needs_blocks():
    with pytest.raises(InputError, match=r"shuffle_blocks is 2, but these samples have no blocks"):
        block_plan(None, 2).indices(0, 0)
