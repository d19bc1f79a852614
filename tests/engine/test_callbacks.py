"""`train.callbacks`."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError, extend
from tests.support import assert_same_weights, history, status, train_until, weights


class Diary(extend.Callback):
    def __init__(self, file):
        self.file = Path(file)

    def note(self, hook, run):
        with self.file.open("a") as file:
            file.write(f"{hook} {run.step}\n")

    def on_start(self, run):
        self.note("start", run)

    def before_update(self, run):
        self.note("update", run)
        run.log("norm", torch.nn.utils.get_total_norm([one.grad for one in run.model.parameters()]))

    def after_step(self, run):
        self.note("step", run)
        run.log("seen loss", run.losses["loss"])

    def after_validation(self, run):
        self.note("validation", run)
        run.log("seen mse", run.metrics["mse"])

    def on_end(self, run):
        self.note("end", run)
        run.log("last", run.total_steps)
        run.log_picture("weights", torch.full((3, 2, 5), 9, dtype=torch.uint8))


class Meddler:
    """No subclass. It draws, keeps a state, changes gradients and a group, freezes, and stops on one worker."""

    def __init__(self, stop_at=None):
        self.stop_at, self.total, self.steps = stop_at, torch.zeros(()), []

    def on_start(self, run):
        run.log("started", 1)

    def before_update(self, run):
        self.total += run.model.head.weight.grad.sum()
        run.model.head.bias.grad += 0.1 * self.total + torch.randn(1)

    def after_step(self, run):
        self.steps.append(run.step)
        run.log("steps", len(self.steps))
        if run.step in (3, 7):
            run.model.body[0].requires_grad_(run.step == 7)
        if run.step == 2:
            run.optimizer.param_groups[-1]["betas"] = (0.5, 0.9)
        run.model(torch.randn(4, 3))  # which moves batch norm's statistics
        run.model.eval()
        if run.step == self.stop_at and run.is_main:
            run.stop()

    def state_dict(self):
        return {"total": self.total, "steps": self.steps}

    def load_state_dict(self, state):
        self.total, self.steps = state["total"], state["steps"]


def callbacks(name, **options):
    return f"train.callbacks={json.dumps([{'factory': f'{__name__}:{name}', 'options': options}])}"


def test_the_hooks_come_in_order_and_what_they_log_is_kept(toy_job, tmp_path):
    overrides = ("train.steps=3", "train.validate_every=2", "run.log_every=1", "train.clip_norm=0.001")
    result = raytrain_jobs.train(toy_job, callbacks("Diary", file=str(tmp_path / "diary")), *overrides)
    assert (tmp_path / "diary").read_text().splitlines() == [
        *("start 0", "update 1", "step 1", "update 2", "step 2", "validation 2"),
        *("update 3", "step 3", "validation 3", "end 3"),
    ]
    run = result.run
    assert history(run, "callback", "seen loss") == history(run, "train", "loss")
    assert history(run, "callback", "seen mse") == history(run, "val", "mse")
    assert dict(history(run, "callback", "norm")) == pytest.approx({1: 0.001, 2: 0.001, 3: 0.001}, rel=1e-3)
    assert history(run, "callback", "last") == [(3, 3)]
    assert Image.open(run / "previews/step-00000003/weights.png").size == (5, 2)
    assert "seen loss" in result.report.read_text()
    assert_same_weights(run, raytrain_jobs.train(toy_job, *overrides, "name=without").run)


def test_it_resumes_exactly_and_on_any_worker_count_and_stops_all_workers(toy_job, train_on, capsys):
    overrides = (callbacks("Meddler", stop_at=9), "train.exact=true", "train.micro_batch_size=2")
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken")
    assert "The callback Meddler has stopped it." in capsys.readouterr().err
    assert (unbroken.step, status(unbroken.run)["last"]["step"]) == (9, 9)
    train_until(3, toy_job, *overrides)
    frozen = weights(unbroken.run.with_name("toy"))["body.0.weight"]
    train_until(7, toy_job, *overrides)
    assert torch.equal(weights(unbroken.run.with_name("toy"))["body.0.weight"], frozen)
    assert not torch.equal(weights(unbroken.run)["body.0.weight"], frozen)
    train_until(9, toy_job, *overrides)
    for run in (raytrain_jobs.train(toy_job, *overrides).run, train_on(3, toy_job, *overrides)):
        assert_same_weights(run, unbroken.run)
        assert history(run, "callback", "steps") == [(step, step) for step in range(1, 10)]
        assert history(run, "callback", "started") == [(0, 1)]
        assert status(run)["state"] == "finished"


class Spoiler(extend.Callback):
    def after_validation(self, run):
        run.model.head.weight.data.zero_()
        run.stop()


def test_the_best_weights_are_those_that_were_scored(toy_job):
    result = raytrain_jobs.train(toy_job, f"train.callbacks=[{__name__}:Spoiler]")
    assert result.step == 5
    assert raytrain_jobs.eval(result.run).metrics == result.best_metrics


class Mistyped:
    def on_step_end(self, run):
        pass


class HalfMistyped(Spoiler):
    def on_epoch_end(self, run):
        pass


class Slower(extend.Callback):
    def after_step(self, run):
        run.optimizer.param_groups[0]["lr"] /= 2


class Forgetful(Spoiler):
    def state_dict(self):
        return {"count": 1}


class Unsaveable(Meddler):
    def state_dict(self):
        return {"files": [Path()]}


class Wordy(extend.Callback):
    def after_step(self, run):
        run.log("all", run.model.head.weight)


@pytest.mark.parametrize(
    ("override", "sentence"),
    [
        (callbacks("Mistyped"), r"train.callbacks\[0\] is .*Mistyped, which has no hook; give it one of on_start"),
        (callbacks("HalfMistyped"), "whose on_epoch_end would never be called"),
        (callbacks("Slower"), "Slower.after_step sets a learning rate.*set it in before_update"),
        (callbacks("Forgetful"), "only one of state_dict and load_state_dict"),
        (callbacks("Meddler", stop=3), "does not take its options .*'stop'"),
        (callbacks("Unsaveable"), r"train.callbacks\[0\], state_dict\(\)\['files'\]\[0\] is a PosixPath"),
        (callbacks("Wordy"), "cannot log 'all'.*give one number"),
        ("train.callbacks=[Meddler]", "module:Class"),
    ],
)
def test_a_wrong_one_is_refused_by_the_first_step(toy_job, override, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(toy_job, override)
