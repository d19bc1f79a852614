import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from raytrain_jobs.config.loading import check_job
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.engine.schedules import learning_rate
from tests.toy import ToyJob


def rates(schedule, lr, total, count=None, steps_per_epoch=1):
    train = {"steps": total * steps_per_epoch, "steps_per_epoch": steps_per_epoch}
    values = {"name": "a", "task": "toy", "data": {"root": "."}, "optimizer": {"lr": lr}, "train": train}
    plan = Plan(check_job(ToyJob, values | {"schedule": schedule}), 100, 1)
    return [learning_rate(plan, step) for step in range((count or total) * steps_per_epoch)]


@pytest.mark.parametrize(
    ("file", "key", "schedule", "lr", "total"),
    [
        ("segmentation/schedules", "poly", {"name": "poly"}, 0.007, 100),
        ("segmentation/schedules", "poly_power2", {"name": "poly", "power": 2}, 0.01, 37),
        ("segmentation/schedules", "step", {"name": "step", "every": 30}, 0.007, 100),
        ("rendering/schedule", "exponential", {"name": "exponential", "every": 1000}, 5e-4, 400),
        (
            "rendering/schedule",
            "multi_step",
            {"name": "multi_step", "milestones": [80, 120, 200, 240], "gamma": 0.5},
            5e-4,
            400,
        ),
        (
            "counting/lr_schedule",
            "lr",
            {"name": "cosine_restarts", "warmup": 50, "warmup_lr": 1e-6, "min_lr": 1e-7},
            1e-4,
            2600,
        ),
    ],
)
def test_the_originals_schedules_by_step_and_by_epoch(shared, file, key, schedule, lr, total):
    expected = np.load(shared / "reference" / f"{file}.npz")[key]
    np.testing.assert_allclose(rates(schedule, lr, total, len(expected)), expected, rtol=1e-6, atol=1e-15)
    by_epoch = rates(schedule | {"unit": "epoch"}, lr, total, len(expected), steps_per_epoch=3)
    np.testing.assert_allclose(by_epoch, expected.repeat(3), rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize(
    ("schedule", "build"),
    [
        ({"name": "constant"}, lambda o: lr_scheduler.ConstantLR(o, 1.0)),
        ({"name": "poly"}, lambda o: lr_scheduler.PolynomialLR(o, 20, 0.9)),
        ({"name": "cosine", "min_lr": 0.01}, lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.01)),
        ({"name": "cosine_restarts", "period_factor": 1}, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5)),
        ({"name": "exponential"}, lambda o: lr_scheduler.ExponentialLR(o, 0.1 ** (1 / 20))),
        ({"name": "step", "every": 4}, lambda o: lr_scheduler.LambdaLR(o, lambda t: 0.1 ** ((t + 3) // 4))),
        ({"name": "multi_step", "milestones": [8]}, lambda o: lr_scheduler.MultiStepLR(o, [5])),
    ],
)
def test_each_schedule_follows_a_linear_warm_up(schedule, build):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.4)
    scheduler, expected = build(optimizer), [0.1, 0.2, 0.3]
    for _ in range(20):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates(schedule | {"warmup": 3, "warmup_lr": 0.1}, 0.4, 23) == pytest.approx(expected)


def test_poly_stays_at_zero_beyond_the_end():
    assert rates({"name": "poly"}, 0.1, 4, count=7)[4:] == [0, 0, 0]
