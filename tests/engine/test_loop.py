"""The loop against loops written by hand in plain PyTorch."""

import copy
import random

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrain_jobs
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.sampling import Plan, Purpose, seed_generators
from raytrain_jobs.engine.transfers import to_device
from raytrain_jobs.tasks import build_task
from tests.support import history, needs_gpu, status, weights
from tests.toy import Network, ToyTask, example, plan_faults

PLAIN = ("data.noise=0", "model.dropout=0", "train.micro_batch_size=8", "schedule.name=constant")


def plain_parts(job, overrides):
    """The first weights and the batches are the run's; all that is done with them is the test's."""
    plan = Plan.of(build_task(read_job(job, overrides)))
    seed_generators(0, Purpose.WEIGHTS)
    model = Network(0.0)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)

    def batch(step, number=0):
        return map(torch.stack, zip(*map(example, plan.indices(step, number)), strict=True))

    return model, batch


@pytest.mark.parametrize(
    ("section", "build"),
    [
        (
            "{name: sgd, lr: 0.02, weight_decay: 0.01}",
            lambda p: torch.optim.SGD(p, 0.02, 0.9, weight_decay=0.01, nesterov=True),
        ),
        ("{name: sgd, lr: 0.02, momentum: 0.5, nesterov: false}", lambda p: torch.optim.SGD(p, 0.02, 0.5)),
        ("{name: adam, lr: 0.02, weight_decay: 0.1}", lambda p: torch.optim.Adam(p, 0.02, weight_decay=0.1)),
        ("{name: adamw, lr: 0.02, weight_decay: 0.1}", lambda p: torch.optim.AdamW(p, 0.02, weight_decay=0.1)),
        (
            "{name: radam, lr: 0.02, betas: [0.8, 0.9], eps: 0.01}",
            lambda p: torch.optim.RAdam(p, 0.02, (0.8, 0.9), 0.01),
        ),
    ],
)
def test_weights_equal_those_of_a_plain_loop(toy_job, section, build):
    overrides = (*PLAIN, f"optimizer={section}", "optimizer.group_lr.body=0.005", "schedule.name=cosine")
    model, batch = plain_parts(toy_job, overrides)
    head = [*model.head.parameters(), model.rare, model.table]
    optimizer = build([{"params": model.body.parameters(), "lr": 0.005}, {"params": head}])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for step in range(12):
        inputs, targets = batch(step)
        optimizer.zero_grad(set_to_none=False)
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()

    torch.testing.assert_close(weights(raytrain_jobs.train(toy_job, *overrides).run), dict(model.state_dict()))


@pytest.mark.parametrize("exact", [False, True])
def test_micro_batches_are_gpus_of_the_original_trainers(toy_job, exact):
    """A replica a micro-batch; mean gradient and statistics; regulariser, clipping and moving average."""
    overrides = (
        *PLAIN,
        *("train.micro_batch_size=4", "optimizer={name: sgd, lr: 0.05, momentum: 0}", f"train.exact={exact}"),
        *("model.regularise=0.1", "train.clip_norm=2", "train.clip_value=0.2", "train.ema=0.3", "run.log_every=12"),
    )
    model, batch = plain_parts(toy_job, overrides)
    average, losses, penalties = copy.deepcopy(model.state_dict()), [], []
    for step in range(12):
        replicas = [copy.deepcopy(model) for _ in range(2)]
        for number, replica in enumerate(replicas):
            inputs, targets = batch(step, number)
            losses.append(torch.nn.functional.mse_loss(replica(inputs), targets))
            penalties.append(0.1 * replica.head.weight.square().sum())
            replica.zero_grad()
            (losses[-1] + penalties[-1] + 0 * replica.rare.sum()).backward()
        for mine, *theirs in zip(model.parameters(), *(r.parameters() for r in replicas), strict=True):
            mine.grad = (theirs[0].grad + theirs[1].grad) / 2
        for mine, *theirs in zip(model.buffers(), *(r.buffers() for r in replicas), strict=True):
            mine.copy_((theirs[0] + theirs[1]) / 2)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.2)
        torch.optim.SGD(model.parameters(), 0.05).step()
        decay = min(0.3, (1 + step) / (10 + step))
        for name, value in model.state_dict().items():
            average[name] = decay * average[name] + (1 - decay) * value if value.is_floating_point() else value

    run = raytrain_jobs.train(toy_job, *overrides).run
    torch.testing.assert_close(weights(run), dict(average))
    assert history(run, "train", "loss") == [(12, pytest.approx(sum(losses).item() / 24, rel=1e-5))]
    assert history(run, "train", "reg_loss") == [(12, pytest.approx(sum(penalties).item() / 24, rel=1e-5))]
    # The streaming metric starts again with each epoch of five steps.
    by_epoch = [(end, pytest.approx(sum(losses[2 * end - 10 : 2 * end]).item() / 10, rel=1e-5)) for end in (5, 10)]
    assert history(run, "train_epoch", "mse") == by_epoch
    assert history(run, "train_epoch", "loss") == by_epoch


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_mixed_precision_equals_a_plain_amp_loop_with_its_skipped_steps(toy_job, precision, dtype):
    overrides = (*PLAIN, f"train.precision={precision}", "train.clip_value=1", "optimizer={name: sgd, lr: 0.01}")
    model, batch = plain_parts(toy_job, overrides)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, nesterov=True)
    scaler, skipped = torch.amp.GradScaler("cpu", enabled=precision == "fp16"), 0
    for step in range(12):
        inputs, targets = batch(step)
        statistics, scale = copy.deepcopy(model.body[1].state_dict()), scaler.get_scale()
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cpu", dtype):
            loss = (model(inputs).float() - targets).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_value_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() < scale:
            skipped += 1
            model.body[1].load_state_dict(statistics)

    run = raytrain_jobs.train(toy_job, *overrides).run
    assert (0 < skipped < 12) == (precision == "fp16")
    assert status(run)["skipped_steps"] == skipped
    torch.testing.assert_close(weights(run), dict(model.state_dict()))


def test_many_overflows_while_the_scaler_settles_are_no_fault(toy_job, capsys):
    run = raytrain_jobs.train(toy_job, "train.precision=fp16", "model.loss_scale=600", "train.steps=30").run
    assert 10 < status(run)["skipped_steps"] < 30
    assert "Skipped" not in capsys.readouterr().err


def test_a_non_finite_sample_skips_its_steps_and_is_named(toy_job, capsys):
    run = raytrain_jobs.train(toy_job, "data.poisoned=[7]", "train.steps=15").run
    assert status(run)["skipped_steps"] == 3
    assert weights(run)["body.1.num_batches_tracked"] == 12
    assert all(value.isfinite().all() for value in weights(run).values())
    notices = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Skipped")]
    assert len(notices) == 3
    assert all("sample-7," in line or "sample-7." in line for line in notices)


def test_a_run_of_non_finite_steps_stops_the_job(toy_job):
    with pytest.raises(raytrain_jobs.RunError, match=r"10 steps in a row .* at step 10, from among .*sample-3"):
        raytrain_jobs.train(toy_job, "data.count=8", "data.poisoned=[3]")


def test_early_stopping_keeps_the_best_weights(toy_job):
    overrides = ("train.steps=400", "train.validate_every=2", "train.early_stopping=3", "optimizer.lr=0.3")
    result = raytrain_jobs.train(toy_job, *overrides)
    best_step, best = min(history(result.run, "val", "mse"), key=lambda row: row[1])
    assert result.step == best_step + 3 * 2 < 400
    assert raytrain_jobs.eval(result.run).metrics["mse"] == pytest.approx(best)
    assert raytrain_jobs.eval(result.run, weights="last").metrics["mse"] == pytest.approx(result.metrics["mse"])
    assert raytrain_jobs.train(toy_job, *overrides).step == result.step


def test_loader_processes_change_nothing(toy_job):
    inline = raytrain_jobs.train(toy_job).run
    forked = raytrain_jobs.train(toy_job, "name=forked", "run.loader_processes=2").run
    other_seed = raytrain_jobs.train(toy_job, "name=other", "seed=1").run
    torch.testing.assert_close(weights(forked), weights(inline), rtol=0, atol=0)
    assert not torch.equal(weights(other_seed)["head.weight"], weights(inline)["head.weight"])


def test_tensorboard_gets_scalars_and_pictures(toy_job):
    run = raytrain_jobs.train(toy_job, "run.log_every=4", "run.previews=[held-out-3]").run
    board = EventAccumulator(str(run / "logs" / "tensorboard")).Reload()
    assert [(e.step, pytest.approx(e.value)) for e in board.Scalars("train/mae")] == history(run, "train", "mae")
    assert [event.step for event in board.Scalars("val/mse")] == [5, 10, 12]
    assert sorted(board.Tags()["images"]) == ["train/flat", "val/held-out-3"]
    assert [path.name for path in (run / "previews" / "step-00000012").iterdir()] == ["held-out-3.png"]


def test_epochs_may_have_a_length_of_their_own(toy_job):
    run = raytrain_jobs.train(toy_job, "train.epochs=2", "train.steps_per_epoch=7").run
    assert history(run, "train_epoch", "count") == [(7, 56), (14, 56)]


def test_running_out_of_memory_names_the_key(toy_job):
    plan_faults(toy_job, ("exhaust", 2, 0))
    with pytest.raises(raytrain_jobs.RunError, match=r"Out of memory; lower train.micro_batch_size \(now 4\)"):
        raytrain_jobs.train(toy_job)
    assert raytrain_jobs.train(toy_job, "train.micro_batch_size=2").step == 12


def test_the_callers_random_state_and_threads_are_left_alone(toy_job):
    before = (torch.get_rng_state().tolist(), random.getstate(), torch.get_num_threads())
    raytrain_jobs.train(toy_job, "train.exact=true")
    assert (torch.get_rng_state().tolist(), random.getstate(), torch.get_num_threads()) == before
    assert not torch.are_deterministic_algorithms_enabled()


def test_batches_move_to_the_device_except_meta():
    moved = to_device(
        {"a": torch.ones(1), "ragged": [torch.ones(2)], "meta": {"b": torch.ones(1)}}, torch.device("meta")
    )
    assert (moved["a"].is_meta, moved["ragged"][0].is_meta, moved["meta"]["b"].is_meta) == (True, True, False)


@needs_gpu
def test_a_gpu_gives_the_weights_of_the_cpu(toy_job):
    on_cpu = raytrain_jobs.train(toy_job, *PLAIN, "optimizer.name=sgd").run
    on_gpu = raytrain_jobs.train(toy_job, *PLAIN, "optimizer.name=sgd", "name=gpu", "run.gpu=true").run
    assert status(on_gpu)["environment"]["processor"] == torch.cuda.get_device_name()
    torch.testing.assert_close(weights(on_gpu), weights(on_cpu), rtol=1e-3, atol=1e-4)


def test_exact_mode_tells_of_an_operation_without_a_deterministic_kernel(toy_job, monkeypatch, capsys):
    monkeypatch.setattr(ToyTask, "adapt", lambda *_: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)))
    raytrain_jobs.train(toy_job, "train.exact=true")
    assert capsys.readouterr().err.count("train.exact cannot hold: put_ does not have a deterministic") == 1
