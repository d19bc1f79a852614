import csv
import pickle
import shutil
from typing import get_args

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.sampling import Purpose, seed_generators
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.segmentation.config import Architecture
from tests.support import train_until, weights


def model_of(**model):
    data = {"root": ".", "classes": ["a", "b", "c"], "augment": {"crop": 32}}
    task = build_task({"task": "segmentation", "data": data, "model": {"pretrained": False, **model}})
    seed_generators(0, Purpose.WEIGHTS)
    return task, task.training.build_model(first_start=False)


@pytest.mark.parametrize("architecture", get_args(Architecture))
def test_each_architecture_trains_on_one_image_of_any_size(architecture):
    task, model = model_of(architecture=architecture, backbone="test_vit" if architecture == "dpt" else "resnet10t")
    logits = model.train()(torch.randint(256, (1, 3, 37, 50), dtype=torch.uint8))
    logits.square().mean().backward()
    assert logits.shape == (1, 3, 37, 50)
    groups = {name: list(group) for name, group in task.training.parameter_groups(model).items()}
    assert sum(map(len, groups.values())) == len(list(model.parameters()))
    assert all(any(p.grad is not None and p.grad.any() for p in group) for group in groups.values())
    assert model.eval()(torch.zeros(1, 3, 9, 200)).shape == (1, 3, 9, 200)


@pytest.mark.parametrize("merge", ["add", "cat"])
def test_fpn_has_the_logits_and_gradients_of_the_library_that_it_comes_from(merge):
    options = {"decoder_merge_policy": merge, "decoder_dropout": 0.0}
    ours = model_of(architecture="fpn", backbone="resnet10t", options=options)[1]
    stock = smp.FPN("tu-resnet10t", encoder_weights=None, classes=3, **options)
    for part, own in zip(stock.children(), (ours.body, ours.head, ours.cls), strict=True):
        part.load_state_dict(own.state_dict())
    images = 255 * torch.rand(2, 3, 64, 96)
    ours = pickle.loads(pickle.dumps(ours))  # as for a process pool
    found, expected = ours(images), stock(ours.normalise(images))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    (found.square().mean() + expected.square().mean()).backward()
    torch.testing.assert_close(
        ours.head.p2.skip_conv.weight.grad, stock.decoder.p2.skip_conv.weight.grad, rtol=1e-2, atol=1e-3
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert (ours(images) - expected).norm() < 0.1 * expected.norm()


def test_model_settings_take_effect():
    image = torch.rand(1, 3, 96, 96) * 255
    sliding, whole = (model_of(backbone="resnet10t", pooling=pooling)[1].eval() for pooling in ("sliding", "global"))
    assert not torch.allclose(sliding(image), whole(image))
    torch.testing.assert_close(sliding(image[..., :32, :32]), whole(image[..., :32, :32]))
    assert model_of(backbone="resnet10t", output_stride=16)[1].body(image).shape[-1] == 6
    narrow = model_of(
        backbone="resnet10t", architecture="deeplabv3plus", output_stride=16, options={"decoder_channels": 24}
    )[1]
    assert (narrow.body(image)[-1].shape[-1], narrow.cls[0].in_channels) == (6, 24)
    with pytest.raises(InputError, match=r"model.options.width is not an option of fpn; use .*decoder_dropout"):
        model_of(architecture="fpn", options={"width": 3})


@pytest.mark.parametrize(
    ("override", "is_frozen"),
    [
        ("model.freeze_backbone=true", lambda name, norms: name.startswith("body.")),
        ("model.norm=frozen", lambda name, norms: name.rpartition(".")[0] in norms),
    ],
)
def test_freezing_holds_across_validations(tiny_job, tmp_path, override, is_frozen):
    overrides = (override, "train.validate_every=1", "optimizer.weight_decay=0.1")
    train_until(2, tiny_job("segmentation"), *overrides)
    before = weights(tmp_path / "runs" / "segmentation")
    after = weights(raytrain_jobs.train(tiny_job("segmentation"), *overrides).run)
    norms = {name.removesuffix(".running_mean") for name in before if name.endswith(".running_mean")}
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if is_frozen(name, norms) or name.startswith("normalise.")}


def test_sync_norm_needs_gpus(tiny_job):
    with pytest.raises(InputError, match=r"model\.norm is sync, which needs GPUs"):
        raytrain_jobs.train(tiny_job("segmentation"), "model.norm=sync")
    task = build_task(read_job(tiny_job("segmentation"), ["model.norm=sync", "data.classes=[a, b]"]))
    model = task.training.build_model(first_start=False)
    assert isinstance(model.head.out_norm[0], torch.nn.SyncBatchNorm)


def mean_iou(pairs):
    truth, predicted = (
        np.concatenate([np.array(Image.open(p)).ravel() for p in paths]) for paths in zip(*pairs, strict=True)
    )
    return np.mean(
        [((truth == c) & (predicted == c)).sum() / ((truth == c) | (predicted == c)).sum() for c in set(truth)]
    )


@pytest.mark.parametrize("overrides", [(), ("model.window=40", "model.window_overlap=0.5")])
def test_predicted_masks_score_what_eval_says(tiny_job, tiny_data, tmp_path, overrides):
    data = tiny_data("segmentation")
    trained = raytrain_jobs.train(tiny_job("segmentation"), "train.steps=20")
    scored = raytrain_jobs.eval(trained.run, *overrides)
    files = raytrain_jobs.predict(trained.run, data / "images" / "val", *overrides, out=tmp_path / "out").files
    pairs = {file.stem: (data / "masks" / "val" / file.name, file) for file in files}
    assert scored.metrics["miou"] == pytest.approx(mean_iou(pairs.values()))
    assert (scored.metrics["miou"] == pytest.approx(trained.metrics["miou"])) == (not overrides)

    by_image = {name: mean_iou([pair]) for name, pair in pairs.items()}
    with scored.scores_file.open() as rows:
        assert {row["sample"]: float(row["miou"]) for row in csv.DictReader(rows)} == pytest.approx(by_image)
    assert [row["sample"] for row in scored.worst] == sorted(by_image, key=by_image.get)
    with Image.open(files[0]) as mask, Image.open(tmp_path / "out" / "overlays" / files[0].name) as overlay:
        assert (mask.mode, overlay.mode, overlay.size) == ("P", "RGB", (96, 96))


def test_predict_overwrites_only_its_own_output(tiny_job, tiny_data, tmp_path):
    run = raytrain_jobs.train(tiny_job("segmentation"), "train.steps=1").run
    photos = shutil.copytree(tiny_data("segmentation") / "images" / "val", tmp_path / "photos")
    original = (photos / "val-000.png").read_bytes()
    with pytest.raises(InputError, match=r"val-000\.png exists and is not an earlier prediction"):
        raytrain_jobs.predict(run, photos, out=photos)
    assert (photos / "val-000.png").read_bytes() == original
    assert [len(raytrain_jobs.predict(run, photos, out=photos / "out").files) for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("processes", [0, 1])
def test_an_image_that_cannot_be_decoded_is_named(tiny_job, tiny_data, tmp_path, processes):
    data = shutil.copytree(tiny_data("segmentation"), tmp_path / "data")
    broken = data / "images" / "train" / "train-005.png"
    broken.write_bytes(broken.read_bytes()[:500])
    with pytest.raises(InputError, match=r"^Cannot read the image .*train-005\.png.*remove it\.$"):
        raytrain_jobs.train(tiny_job("segmentation"), f"data.root={data}", f"run.loader_processes={processes}")


def test_transformers_take_any_size_or_are_refused_before_training():
    model = model_of(architecture="fpn", backbone="swin_tiny_patch4_window7_224")[1].eval()
    assert model(torch.zeros(1, 3, 70, 100)).shape == (1, 3, 70, 100)
    with pytest.raises(InputError, match="does not give such features at any image size"):
        model_of(backbone="maxvit_nano_rw_256")
