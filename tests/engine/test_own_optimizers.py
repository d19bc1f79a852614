"""`optimizer.factory`, `schedule.factory`, the schedules that torch drives, and `train.changes`."""

import json
import math
from collections import Counter, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.engine.state import Means
from raytrain_jobs.storage.own_state import pack, unpack
from tests.support import assert_same_weights, checkpoints, history, status, train_until, weights


class Odd(torch.optim.Optimizer):
    """Its state has other shapes and types than its parameters, some of it is in its groups, and it draws."""

    def __init__(self, groups, noise=0.01):
        super().__init__(groups, {"lr": 0.01, "noise": noise, "travelled": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state |= {"count": torch.tensor(2**40), "sum": torch.tensor(0.1, dtype=torch.float64)}
                    state |= {"norms": [torch.ones(3)], "sign": "minus", "calls": 0}
                state["count"] += 1
                state["calls"] += 1
                state["sum"] += parameter.grad.double().square().sum()
                state["norms"] = [*state["norms"], parameter.grad.norm().expand(3).clone()][-2:]
                scale = float(state["sum"] % 1e-7) * 1e6 + int(state["count"] % 3) / 10 + 1 / state["calls"]
                scale /= 1 + float(state["norms"][0][0]) + group["travelled"]
                direction = parameter.grad + group["noise"] * torch.randn_like(parameter)
                parameter += {"minus": -1}[state["sign"]] * group["lr"] * scale * direction
            group["travelled"] += group["lr"]


class Counting(torch.optim.SGD):
    """It keeps a state that belongs to no parameter."""

    def step(self, closure=None):
        self.state["all"]["steps"] = self.state["all"].get("steps", 0) + 1
        super().step()


class Freezer:
    def after_step(self, run):
        run.log("steps", run.optimizer.state["all"]["steps"])
        run.model.body.requires_grad_(run.step not in (3, 4))


def of_torch(job, groups):
    options = dict(job.optimizer.options)
    return getattr(torch.optim, options.pop("kind"))(groups, **options)


def odd(job, groups):
    return Odd(groups, **job.optimizer.options)


def counting(job, groups):
    return Counting(groups, lr=0.01, momentum=0.9)


def chained(job, optimizer):
    """Its state holds a function and a Counter, and its cosine goes on from the optimiser's present rate."""
    parts = [lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3), lr_scheduler.MultiStepLR(optimizer, [1])]
    parts.append(lr_scheduler.CosineAnnealingLR(optimizer, job.train.steps - 6))
    return lr_scheduler.SequentialLR(optimizer, parts, [3, 6])


def on_plateau(job, optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, **job.schedule.options)


def own(section, function, **more):
    return f"{section}={json.dumps({'factory': f'{__name__}:{function}', **more})}"


def rates(run):
    return [rate for _, rate in history(run, "train", "lr")]


def torch_rates(make, count, lr=0.02, scores=None):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr, momentum=0.9)
    scheduler, found = make(optimizer), []
    for step in range(count):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if scores is None and step < count - 1:
            scheduler.step()
        elif scores and step + 1 in scores:
            scheduler.step(scores[step + 1])
    return found


CASES = {
    "odd": [own("optimizer", "odd"), own("schedule", "chained"), "model.grow_at=5"],
    "factored": [own("optimizer", "of_torch", options={"kind": "Adafactor"}), "schedule.name=one_cycle"],
    "nadam": [
        own("optimizer", "of_torch", options={"kind": "NAdam"}, lr=0.3, group_lr={"head": 0.1}),
        *("schedule={name: plateau, patience: 0, threshold: 0.9, gamma: 0.5}", "train.validate_every=2"),
    ],
    "changes": [
        own("optimizer", "odd", lr=0.01),
        "train.changes=[{step: 4, values: {optimizer.options.noise: 0.5}}, {step: 9, values: {optimizer.lr: 0.1}}]",
        *("train.validate_every=4", "train.ema=0.8"),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_exactly_and_on_any_worker_count(toy_job, train_on, case):
    overrides = [*CASES[case], "train.exact=true", "run.log_every=1"]
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken").run
    for step in (2, 4, 6, 9):
        train_until(step, toy_job, *overrides)
    resumed = raytrain_jobs.train(toy_job, *overrides).run
    for run in (resumed, train_on(2, toy_job, *overrides)):
        assert_same_weights(run, unbroken)
        assert rates(run) == rates(unbroken)
    assert len(set(rates(unbroken))) > 2
    assert sorted(file.suffix for file in checkpoints(resumed)[-1].iterdir()) == [".json", ".json", ".safetensors"]


def test_freezing_keeps_the_state_that_belongs_to_no_parameter_and_resumes_exactly(toy_job):
    overrides = (own("optimizer", "counting"), f"train.callbacks=[{__name__}:Freezer]", "run.log_every=1")
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken").run
    assert history(unbroken, "callback", "steps") == [(step, step) for step in range(1, 13)]
    train_until(4, toy_job, *overrides)
    assert_same_weights(raytrain_jobs.train(toy_job, *overrides).run, unbroken)


def test_an_own_adam_is_the_built_in_one_with_its_groups_and_weight_decay(toy_job):
    keys = {"lr": 0.03, "group_lr": {"head": 0.01}, "weight_decay": 0.3, "decay_norms_and_biases": False}
    built_in = raytrain_jobs.train(toy_job, f"optimizer={json.dumps({'name': 'adamw', **keys})}", "name=built-in")
    mine = raytrain_jobs.train(toy_job, own("optimizer", "of_torch", options={"kind": "AdamW", "lr": 5.0}, **keys))
    assert_same_weights(mine.run, built_in.run, tolerance=1e-5)


def test_without_a_rate_in_the_job_the_factorys_own_holds(toy_job):
    factory = own("optimizer", "of_torch", options={"kind": "RMSprop", "lr": 0.007})
    run = raytrain_jobs.train(toy_job, factory, "run.log_every=1").run
    assert rates(run) == pytest.approx([0.007 * (1 + math.cos(math.pi * step / 12)) / 2 for step in range(12)])


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ("schedule={name: one_cycle}", lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, 12)),
        (
            "schedule={name: one_cycle, pct_start: 0.5, div_factor: 4, final_div_factor: 10}",
            lambda o: lr_scheduler.OneCycleLR(o, 0.02, 12, pct_start=0.5, div_factor=4, final_div_factor=10),
        ),
    ],
)
def test_one_cycle_has_torchs_rates(toy_job, schedule, make):
    assert rates(raytrain_jobs.train(toy_job, schedule, "run.log_every=1").run) == torch_rates(make, 12)


def test_cycled_momentum_and_a_schedule_by_epoch_take_effect(toy_job):
    plain = raytrain_jobs.train(toy_job, "schedule={name: one_cycle}", "name=plain").run
    cycled = raytrain_jobs.train(toy_job, "schedule={name: one_cycle, momentum: [0.5, 0.95]}", "name=cycled").run
    assert not torch.allclose(weights(plain)["head.weight"], weights(cycled)["head.weight"], atol=1e-3)
    by_epoch = ("schedule={name: one_cycle, unit: epoch}", "train.epochs=4", "run.log_every=1")
    expected = torch_rates(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, 4), 4)
    assert rates(raytrain_jobs.train(toy_job, *by_epoch).run) == np.repeat(expected, 5).tolist()


@pytest.mark.parametrize("is_own", [False, True])
def test_a_plateau_lowers_the_rate_as_torch_does(toy_job, is_own):
    options = {"patience": 1, "threshold": 0.5, "min_lr": 0.001}
    schedule = own("schedule", "on_plateau", options=options | {"factor": 0.2}, monitor="loss")
    schedule = schedule if is_own else f"schedule={json.dumps({'name': 'plateau', 'gamma': 0.2, **options})}"
    run = raytrain_jobs.train(toy_job, schedule, "train.steps=24", "train.validate_every=2", "run.log_every=1").run
    scores = dict(history(run, "val", "loss" if is_own else "mse"))
    expected = torch_rates(lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.2, **options), 24, scores=scores)
    assert rates(run) == expected
    assert sorted(set(expected)) == pytest.approx([0.001, 0.004, 0.02])


def test_a_warm_up_leads_into_a_plateau_schedule(toy_job):
    run = raytrain_jobs.train(toy_job, "schedule={name: plateau, warmup: 4}", "run.log_every=1").run
    assert rates(run)[:6] == pytest.approx([0, 0.005, 0.01, 0.015, 0.02, 0.02])


def test_changes_are_the_same_as_a_schedule_and_may_be_added_for_steps_to_come(toy_job):
    common = ("optimizer={name: sgd, lr: 0.02}", "run.log_every=3")
    stepped = raytrain_jobs.train(toy_job, *common, "schedule={name: step, every: 7, gamma: 0.5}", "name=stepped").run
    common, change = (*common, "schedule.name=constant"), "train.changes=[{step: 7, values: {optimizer.lr: 0.01}}]"
    train_until(5, toy_job, *common)
    changed = raytrain_jobs.train(toy_job, *common, change).run
    assert_same_weights(changed, stepped)
    for split, name in (("train", "loss"), ("train_epoch", "mse"), ("val", "mse")):
        assert history(changed, split, name) == history(stepped, split, name)
    assert [start["step"] for start in status(changed)["starts"]] == [0, 5]
    with pytest.raises(InputError, match=r"train.changes was \[.*0.01.*\] and is now \[\]"):
        raytrain_jobs.train(toy_job, *common, "train.steps=20")


def test_a_change_reaches_the_loss_and_the_augmentation(tiny_job):
    job, changes = tiny_job("segmentation"), {"loss.dice": 1.0, "data.augment.crop": 32}
    runs = [
        raytrain_jobs.train(job | {"name": name}, "run.log_every=2", f"train.changes={json.dumps(listed)}").run
        for name, listed in {
            "none": [],
            "crop": [{"step": 4, "values": {"data.augment.crop": 32}}],
            "both": [{"step": 4, "values": changes}],
        }.items()
    ]
    none, crop, _ = (history(run, "train", "loss") for run in runs)
    assert none[:2] == crop[:2] and none[2] != crop[2]
    assert [step for step, _ in history(runs[2], "train", "dice_loss")] == [6, 8]


def test_a_change_that_does_not_fit_the_data_is_refused_at_the_start(tiny_job, tmp_path):
    with pytest.raises(InputError, match=r"loss\.class_weights"):
        change = "train.changes=[{step: 4, values: {loss.class_weights: [1, 1, 1, 1, 1, 1, 1, 1, 1]}}]"
        raytrain_jobs.train(tiny_job("segmentation"), change)
    assert not (tmp_path / "runs").exists()


def test_a_mean_is_over_the_steps_that_have_the_value():
    means = Means()
    for values in ({"old": 1, "all": 1}, {"old": 2, "all": 2}, {"new": 5, "all": 3}, {"old": 6, "all": 6}):
        means = Means.model_validate_json(means.model_dump_json())
        means.add(values)
    assert means.take() == {"old": 3, "new": 5, "all": 3}


def test_any_plain_state_survives_json():
    state = {0: (1, [math.inf, None]), ("a", 1): {"x"}, "recent": deque([1.5], 3), "tensor": "text"}
    state |= {"array": np.arange(4, dtype=np.int16).reshape(2, 2), "scalar": np.float32(0.1), "seen": Counter("aab")}
    tensors = {}
    back = unpack(json.loads(json.dumps(pack(state, tensors, "state"))), tensors)
    assert repr(back) == repr(state)


@pytest.mark.parametrize("state", [defaultdict(list), namedtuple("Pair", "a b")(1, 2)])
def test_a_state_that_would_come_back_as_another_type_is_refused(state):
    with pytest.raises(InputError, match=f"state is a {type(state).__name__}"):
        pack(state, {}, "state")


def flat(job, optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, job.train.steps)


def regrouped(job, groups):
    return torch.optim.SGD([parameter for group in groups for parameter in group["params"]], lr=0.5)


def unsaveable(job, groups):
    optimizer = torch.optim.SGD(groups)
    optimizer.register_step_post_hook(lambda *_: optimizer.state[groups[0]["params"][0]].update(rng=torch.Generator()))
    return optimizer


def partial(job, groups):
    return torch.optim.SGD(groups[:1])


def lbfgs(job, groups):
    return torch.optim.LBFGS([parameter for group in groups for parameter in group["params"]])


def nothing(job, given):
    return None


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        ([own("optimizer", "nothing")], "optimizer.factory returns a NoneType; return a torch.optim.Optimizer"),
        ([own("optimizer", "lbfgs")], "LBFGS, which repeats the forward pass"),
        ([own("optimizer", "partial")], "other parameters than those of its `groups`"),
        ([own("optimizer", "regrouped", lr=0.01)], "no group has the job's lr of 0.01; when you split a group"),
        (
            [own("schedule", "flat"), "optimizer.group_lr.head=0.5"],
            "one rate for all groups, despite optimizer.group_lr",
        ),
        ([own("optimizer", "odd", weight_decay=0.1)], "no weight decay; remove optimizer.weight_decay"),
        ([own("optimizer", "odd", group_lr={"head": 0.1})], "group_lr .* has no effect without optimizer.lr"),
        ([own("optimizer", "odd", momentum=0.5)], "optimizer.momentum is 0.5, but does not apply"),
        ([own("optimizer", "missing")], "optimizer.factory is .*, which cannot be imported"),
        (
            [own("optimizer", "unsaveable")],
            r"optimizer.factory, state_dict\(\)\['state'\]\[0\]\['rng'\] is a Generator",
        ),
        ([own("schedule", "nothing")], "schedule.factory returns a NoneType"),
        ([own("schedule", "chained", monitor="loss")], "takes no score; remove schedule.monitor"),
        ([own("schedule", "on_plateau", options={"mode": "max"})], "looks for the max of mse; pass mode='min'"),
        (
            ["optimizer={name: sgd, momentum: 0.5}", "schedule={name: one_cycle, momentum: [0.8, 0.9]}"],
            "optimizer.momentum is 0.5, but has no effect with schedule.momentum",
        ),
        (["train.changes=[{step: 2, values: {model.dropout: 0.1}}]"], "has model.dropout, which cannot change"),
        (["train.changes=[{step: 2, values: {optimizer.name: sgd}}]"], "has optimizer.name, which cannot change"),
        (["train.changes=[{step: 2, values: {train.ema: 0.9}}]"], "an average cannot be turned on or off"),
        (["train.changes=[{step: 2, values: {optimizer.decay_norms_and_biases: false}}]"], "would regroup"),
        (["train.changes=[{step: 2, values: {optimizer.lr: -1}}]"], "from step 2 on: optimizer.lr is -1"),
        (["train.changes=[{step: 2, values: {}}, {step: 1, values: {}}]"], "list them in rising order"),
    ],
)
def test_what_cannot_work_is_refused_with_a_fix(toy_job, overrides, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(toy_job, *overrides)
