"""Worker counts on plain Gloo processes. tests/runtime has the same on Ray."""

import os

import pytest

import raytrain_jobs
from raytrain_jobs.runtime.faults import is_lost_machine
from tests.engine.gloo import rank_main
from tests.support import TINY_JOBS, assert_same_weights, before_step, history, slow, status
from tests.toy import ToyTask


@pytest.mark.parametrize("count", [slow(2), 3])
@pytest.mark.parametrize("name", TINY_JOBS)
def test_exact_mode_gives_the_same_bits(train_on, tiny_job, name, count):
    alone = raytrain_jobs.train(tiny_job(name), "train.exact=true").run
    assert_same_weights(train_on(count, tiny_job(name), "train.exact=true"), alone)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("count", [2, 3, 5])
def test_uneven_shares_unused_parameters_growth_skips_and_few_validation_samples(train_on, toy_job, count, exact):
    overrides = (
        *("train.batch_size=14", "train.micro_batch_size=2", "optimizer={name: sgd, lr: 0.01}", f"train.exact={exact}"),
        *("data.val_count=2", "data.poisoned=[3]", "model.grow_at=5", "train.ema=0.9"),
    )
    alone, shared = raytrain_jobs.train(toy_job, *overrides).run, train_on(count, toy_job, *overrides)
    assert_same_weights(shared, alone, tolerance=0 if exact else 1e-4)
    assert status(shared)["skipped_steps"] == status(alone)["skipped_steps"] > 0
    assert status(shared)["last"]["metrics"]["count"] == 2
    for split in ("train_epoch", "val"):
        assert dict(history(shared, split, "mse")) == pytest.approx(dict(history(alone, split, "mse")), rel=1e-4)


def test_the_default_mode_resumes_to_the_same_bits_on_the_same_workers(train_on, tiny_job):
    job, constant = tiny_job("segmentation"), "schedule.name=constant"
    unbroken = train_on(3, job, constant, "name=unbroken")
    train_on(3, job, constant, "train.steps=4")
    assert_same_weights(train_on(3, job, constant), unbroken)


class BlindOnOneWorker(ToyTask):
    def step(self, model, batch):
        result = super().step(model, batch)
        if model.training and batch["meta"][0] % 2:  # as when no ray of a micro-batch hits anything
            result.loss = result.loss.detach()
        return result


def test_a_micro_batch_without_a_gradient_does_not_hang_the_others(train_on, toy_job):
    overrides = (f"task={__name__}:BlindOnOneWorker", "optimizer={name: sgd, lr: 0.01}")
    assert_same_weights(train_on(2, toy_job, *overrides), raytrain_jobs.train(toy_job, *overrides).run, tolerance=1e-4)


def rank_main_until_rank_1_goes(values, rank, world_size, store):
    if rank == 1:
        with before_step(3, lambda: os._exit(0)):
            rank_main(values, rank, world_size, store)
    with pytest.raises(RuntimeError) as raised:
        rank_main(values, rank, world_size, store)
    (store.parent / "is-lost").write_text(str(is_lost_machine(raised.value)))


@pytest.mark.parametrize("exact", [False, True])
def test_a_worker_that_goes_before_the_gradient_sync_counts_as_a_lost_machine(train_on, toy_job, tmp_path, exact):
    train_on(2, toy_job, f"train.exact={exact}", main=rank_main_until_rank_1_goes)
    assert (tmp_path / "is-lost").read_text() == "True"
