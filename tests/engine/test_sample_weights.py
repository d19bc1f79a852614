from collections import Counter

import numpy as np
import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.tasks import build_task
from tests.support import save_image


def drawn(job, *overrides, steps=1000):
    task = resolve_job(build_task(read_job(job, overrides)))
    plan, names = Plan.of(task), task.data.training_samples().names
    places = [(step, number) for step in range(steps) for number in range(task.job.micro_batches)]
    return [names[index] for place in places for index in plan.indices(*place)]


def shares(names):
    return {name: count / len(names) for name, count in Counter(names).items()}


def by_number(job, names):
    return [int(name.removeprefix("sample-")) for name in names]


def test_samples_come_in_proportion_to_their_weights_whatever_the_micro_batch(toy_job, caplog):
    overrides = (f"train.sample_weights={__name__}:by_number", "data.count=5")
    names = drawn(toy_job, *overrides)
    assert shares(names) == pytest.approx({f"sample-{number}": number / 10 for number in (1, 2, 3, 4)}, abs=0.015)
    assert "have the weight 0, and are never drawn: sample-0." in caplog.text
    assert drawn(toy_job, *overrides, "train.micro_batch_size=2", steps=20) == names[:160]
    assert drawn(toy_job, *overrides, "seed=1", steps=20) != names[:160]


def test_balanced_masks_draw_each_class_as_often(tmp_path):
    for name, values in {"a": [0, 0], "b": [0, 0], "c": [0, 1], "d": [2, 255], "val": [0, 1]}.items():
        split = "val" if name == "val" else "train"
        save_image(tmp_path / f"images/{split}/{name}.png", np.full((8, 8, 3), ord(name[0]), np.uint8))
        save_image(tmp_path / f"masks/{split}/{name}.png", np.tile(np.uint8(values), (8, 4)))
    job = {"task": "segmentation", "data": {"root": str(tmp_path)}, "train": {"batch_size": 8}}
    found = {name[0]: share for name, share in shares(drawn(job, "train.sample_weights=balanced")).items()}
    assert found == pytest.approx({"a": 1 / 9, "b": 1 / 9, "c": 1 / 9 + 1 / 3, "d": 1 / 3}, abs=0.015)


def test_a_datasets_targets_balance_it(tiny_job):
    names = drawn(tiny_job("moved"), "train.sample_weights=balanced")
    green = [f"train-{index}" for index in range(4)]  # of 28; its folder is the first
    assert sum(shares(names)[name] for name in green) == pytest.approx(0.5, abs=0.02)


def too_few(job, names):
    return [1, 2]


def negative(job, names):
    return [float("nan"), -1] + [1] * (len(names) - 2)


def zeros(job, names):
    return [0] * len(names)


def by_name(job, names):
    return dict.fromkeys(names, 1)


@pytest.mark.parametrize(
    ("weights", "sentence"),
    [
        ("balanced", "these samples have no classes"),
        (f"{__name__}:too_few", r"have the shape \[2\]; give one for each of the 40 training samples"),
        (f"{__name__}:negative", "negative or not finite for sample-0, sample-1;"),
        (f"{__name__}:zeros", "are all 0"),
        (f"{__name__}:by_name", "are no numbers"),
    ],
)
def test_wrong_weights_are_refused_before_the_run_begins(toy_job, tmp_path, weights, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(toy_job, f"train.sample_weights={weights}")
    assert not (tmp_path / "runs").exists()
