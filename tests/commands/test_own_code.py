"""Factories, and first weights from elsewhere."""

import json
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import raytrain_jobs
from raytrain_jobs import InputError
from tests.support import history, status, weights, write

HERE = "tests.commands.test_own_code"
STILL = ("train.steps=1", "optimizer={name: sgd, lr: 1.0e-30}")


def convolution(job):
    return nn.Conv2d(3, job.model.options["channels"], 4, stride=4)


class Fog(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, points, directions):
        raw = self.layer(points)
        return F.softplus(raw[:, 0]), raw[:, 1:].sigmoid()


def constant_loss(job):
    return lambda output, *labels: {
        "loss": 0 * output.sum() + job.loss.options["value"],
        "mine": output.new_tensor(2.0),
    }


def plain_cross_entropy(job):
    return F.cross_entropy


def void_corner(job):
    def augment(sample):
        sample["mask"][:8] = -1
        sample["image"] //= 2  # in place, which must not reach the cache
        return sample

    return augment


def few_records(job):
    if job.task == "rendering":
        with open(f"{job.data.root}/transforms_train.json") as file:  # noqa: PTH123
            content = json.load(file)
        return {
            "train": [
                frame | {"image": f"{frame['file_path']}.png", "camera_angle_x": content["camera_angle_x"]}
                for frame in content["frames"][:9]
            ]
        }
    if job.task == "counting":
        return {split: [{"image": f"images/{split}-000.png", "points": [[5, 5]] * 7}] for split in ("train", "val")}
    return {
        split: [{kind: f"{kind}s/{split}/{split}-000.png" for kind in ("image", "mask")}] for split in ("train", "val")
    }


@pytest.mark.parametrize(
    ("name", "model", "tensor"),
    [
        ("segmentation", {"factory": f"{HERE}:convolution", "options": {"channels": 4}}, "body.weight"),
        ("counting", {"factory": f"{HERE}:convolution", "options": {"channels": 5}}, "body.features.weight"),
        ("rendering", {"factory": f"{HERE}:Fog", "samples": 4, "fine_samples": 0}, "field.coarse.layer.weight"),
    ],
)
def test_own_models_losses_and_data(tiny_job, name, model, tensor):
    job = tiny_job(name) | {"model": model, "loss": {"factory": f"{HERE}:constant_loss", "options": {"value": 3.0}}}
    result = raytrain_jobs.train(job, f"data.factory={HERE}:few_records", "train.steps=2")
    assert tensor in weights(result.run)
    assert (history(result.run, "train", "loss"), history(result.run, "train", "mine")) == ([(2, 3.0)], [(2, 2.0)])
    assert len(json.loads((result.run / "samples.json").read_text())["train"]) == (7 if name == "rendering" else 1)
    assert raytrain_jobs.eval(result.run).metrics == result.metrics


def test_own_augmentation_and_torchs_own_loss(tiny_job):
    job = tiny_job("segmentation") | {"loss": {}}
    job["data"]["augment"] = {"factory": f"{HERE}:void_corner"}
    built_in = raytrain_jobs.train(job, "train.steps=4", "name=a", "run.cache_mb=0").run
    own = raytrain_jobs.train(job, "train.steps=4", f"loss.factory={HERE}:plain_cross_entropy").run
    assert history(own, "train", "loss")[0] == pytest.approx(history(built_in, "train", "loss")[0], rel=1e-3)


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        (["model={factory: 'nowhere:make'}"], "model.factory is 'nowhere:make', which cannot be imported"),
        ([f"model.factory={HERE}:convolution"], "model.backbone is 'test_resnet', but has no effect with a factory"),
        (
            [f"model={{factory: '{HERE}:convolution', options: {{channels: 9}}}}"],
            r"returns \[2, 9, 12, 12\]; return \[B, 4, h, w\]",
        ),
        (["loss.options.a=1"], "has no effect without a factory"),
        ([f"data.factory={HERE}:plain_cross_entropy"], "must return a dict from train, val or test"),
        ([f"task={HERE}:Fog"], "is no Task"),
        (["task=raytrain_jobs.extend:Task"], "which lacks build_model"),
    ],
)
def test_mistakes_in_own_code_are_named(tiny_job, overrides, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(tiny_job("segmentation"), *overrides)


@pytest.mark.parametrize(
    ("module", "text", "fix"),
    [
        (
            "lacks_a_library",
            "\nimport not_installed",
            r"install the package that has not_installed.*library.py, line 2",
        ),
        ("divides", "\n\n1 / 0", r"ZeroDivisionError.*; mend .*divides.py, line 3"),
        ("unclosed", "make = (", r"unclosed.py, line 1\)\); mend that line"),
        ("lacks_the_name", "", "has no attribute 'make'.*; write it as module:name"),
    ],
)
def test_a_module_that_fails_to_import_gets_the_fix_for_its_cause(tiny_job, tmp_path, monkeypatch, module, text, fix):
    monkeypatch.syspath_prepend(write(tmp_path / f"{module}.py", text).parent)
    with pytest.raises(InputError, match=fix):
        raytrain_jobs.train(tiny_job("segmentation"), f"model={{factory: '{module}:make'}}")


def parameters_of(tensors, prefix):
    return {name: value for name, value in tensors.items() if name.startswith(prefix) and name.endswith("weight")}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {
            "epoch": 3,
            "model_state": {"model": {f"module.{k}": v for k, v in state.items()}, "optimizer": {}},
        },
        lambda state: {"epoch": 3, "model_state_dict": state, "best_scores": {"mae": [np.float64(7.5)]}},
        lambda state: {"net": state, "optim": {}, "recorder": {"step": 9}},
    ],
)
def test_init_from_a_state_dict_in_each_originals_layout(tiny_job, trained, tmp_path, capsys, wrap):
    source = weights(trained("counting"))
    torch.save(wrap(source), tmp_path / "ckpt.pth")
    run = raytrain_jobs.train(tiny_job("counting"), *STILL, f"model.init_from={tmp_path / 'ckpt.pth'}").run
    torch.testing.assert_close(parameters_of(weights(run), ""), parameters_of(source, ""))
    assert "100% of the parameters. Started anew: none." in capsys.readouterr().err


def test_init_from_a_bare_backbone_finds_its_place(tiny_job, tmp_path, capsys):
    source = timm.create_model("test_resnet").state_dict()
    torch.save(source, tmp_path / "backbone.pt")
    run = raytrain_jobs.train(tiny_job("segmentation"), *STILL, f"model.init_from={tmp_path / 'backbone.pt'}").run
    loaded = {
        name.removeprefix("body.features."): value for name, value in parameters_of(weights(run), "body.").items()
    }
    torch.testing.assert_close(loaded, {name: source[name] for name in loaded}, atol=1e-20, rtol=0)
    assert re.search(r"Started anew: head\..*Skipped in the file: fc.bias, fc.weight\.", capsys.readouterr().err)


@pytest.mark.parametrize(("classes", "is_kept"), [("auto", True), ("[a, b, c, d]", False), ("6", False)])
def test_init_from_a_run_starts_a_new_classifier_for_other_classes(tiny_job, trained, classes, is_kept):
    source = weights(trained("segmentation"), "best")
    ours = weights(
        raytrain_jobs.train(
            tiny_job("segmentation"), *STILL, f"model.init_from={trained('segmentation')}", f"data.classes={classes}"
        ).run
    )
    torch.testing.assert_close(parameters_of(ours, "head."), parameters_of(source, "head."))
    assert torch.equal(ours["cls.weight"], source["cls.weight"]) == is_kept


def test_init_from_a_grid_that_has_grown(tiny_job, trained):
    result = raytrain_jobs.train(tiny_job("rendering"), *STILL, f"model.init_from={trained('rendering')}")
    assert result.metrics["psnr"] == pytest.approx(status(trained("rendering"))["best"]["metrics"]["psnr"])


def test_init_from_refuses_what_does_not_fit_or_would_run_code(tiny_job, trained, tmp_path):
    torch.save({"model": nn.Linear(1, 1)}, tmp_path / "pickled.pt")
    for source, sentence in [
        (trained("rendering"), "fits only 0% of this model"),
        (tmp_path / "pickled.pt", "holds more than tensors"),
        (write(tmp_path / "text.pt", "hello"), "is damaged"),
        (tmp_path / "absent", "neither a file nor a run"),
    ]:
        with pytest.raises(InputError, match=sentence):
            raytrain_jobs.train(tiny_job("counting"), f"model.init_from={source}")
