import numpy as np
import pytest
import torch

import raytrain_jobs
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.config.section import flatten
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.segmentation import recipes
from tests.support import save_image, save_tiff

SIDE, CONV = 128, "model.architecture=conv"


def street():
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[60:], mask[70:110, 10:60] = 1, 2
    return mask


def street_with_a_pole():
    mask = street()
    mask[20:80, 100:103] = 3
    return mask


def cracks():
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[:, 30:33], mask[:, 90:92] = 1, 1
    return mask


def written(folder, mask, *overrides, bands=3):
    for number in range(4):
        pixels = np.random.RandomState(number).randint(256, size=(*mask.shape, bands), dtype=np.uint8)
        if bands == 3:
            save_image(folder / f"data/images/{number}.png", pixels)
        else:
            save_tiff(folder / f"data/images/{number}.tif", pixels.astype(np.float32), planarconfig="contig")
        save_image(folder / f"data/masks/{number}.png", mask)
    result = raytrain_jobs.init("segmentation", folder / "data", "run.gpu=false", *overrides, out=folder / "job.yaml")
    build_task(values := read_job(result.job))
    return flatten(values), " ".join(result.job.read_text().replace("#", "").split())


def test_photographs_are_offered_dinov2_and_only_hard_classes_get_their_crops_and_loss(tmp_path):
    job, text = written(tmp_path / "plain", street())
    assert (job["model.architecture"], job["model.backbone"]) == ("fpn", "resnet18")
    assert "most classes are broad" in text and "give init model.architecture=conv" in text
    assert not job.keys() & {"loss.dice", "data.augment.rare_class_sampling", "data.augment.rotate90"}
    for override in ("model.architecture=unet", "model.freeze_backbone=true"):  # as earlier releases' jobs did
        build_task(read_job(tmp_path / "plain/job.yaml", [override]))

    job, text = written(tmp_path / "pole", street_with_a_pole(), "data.classes=[sky, road, car, pole]", CONV)
    assert (job["model.backbone"], job["loss.dice"]) == ("facebook/dinov2-small", 1)
    assert job["data.augment.rare_class_sampling"] == 0.5
    assert "thin (pole) or rare (pole)" in text and "on a CPU" in text


@pytest.mark.parametrize(
    ("mask", "bands", "reason", "is_turned"),
    [
        (cracks(), 3, "under 7 pixels wide", True),
        (street(), 5, "not photographs", False),
        (street()[::2, ::2], 3, "too small", False),
    ],
)
def test_what_does_not_suit_a_vit_gets_a_unet(tmp_path, mask, bands, reason, is_turned):
    job, text = written(tmp_path, mask, bands=bands)
    assert (job["model.architecture"], "data.augment.rotate90" in job) == ("unet", is_turned)
    assert reason in text


@pytest.mark.parametrize("override", ["model.architecture=unet", "optimizer.weight_decay=0.01"])
def test_a_key_that_goes_with_the_recipe_for_thin_classes_keeps_it(tmp_path, override):
    asked, unasked = written(tmp_path / "asked", cracks(), override)[0], written(tmp_path / "unasked", cracks())[0]
    keys = ("model.architecture", "data.augment.crop", "train.steps")
    assert [asked[key] for key in keys] == [unasked[key] for key in keys]


def test_a_gpu_gets_longer_training_and_with_many_images_the_whole_backbone(tmp_path, monkeypatch):
    few = written(tmp_path / "few", street(), "run.gpu=true", CONV)[0]
    monkeypatch.setattr(recipes, "_MANY_IMAGES", 2)
    many, on_cpu = (
        written(tmp_path / "many", street(), "run.gpu=true", CONV)[0],
        written(tmp_path / "cpu", street(), CONV)[0],
    )
    assert [job.get("model.trainable_blocks") for job in (few, many, on_cpu)] == [4, None, 4]
    assert many["optimizer.layer_decay"] == 0.8
    assert few["train.steps"] > 5 * on_cpu["train.steps"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.architecture=unet"],
        ["model.norm=frozen"],
        ["model.freeze_backbone=true"],
        ["model.pretrained=false"],
        ["optimizer.name=sgd", "loss.reduction=hard_mining"],
        ["tune.space.model.architecture={grid: [unet, pan]}"],
    ],
)
def test_who_sets_a_released_key_of_the_model_gets_the_model_of_earlier_releases(tmp_path, overrides):
    job = written(tmp_path, street_with_a_pole(), *overrides)[0]
    architecture = "unet" if overrides == ["model.architecture=unet"] else "fpn"
    assert (job["model.architecture"], job["model.backbone"], job["train.steps"]) == (architecture, "resnet18", 2000)


@pytest.mark.parametrize(
    "overrides",
    [
        [CONV, "schedule.unit=epoch", "train.micro_batch_size=4", "data.augment.method=resized_crop"],
        ["model.architecture=linear", "model.freeze_backbone=true"],
        ["model.backbone=test_vit", "model.pretrained=false"],
        ["model.backbone=facebook/dinov2-small", "model.trainable_blocks=1", "optimizer.name=adam"],
    ],
)
def test_the_vit_recipe_goes_with_the_users_keys(tmp_path, overrides):
    assert written(tmp_path, street_with_a_pole(), *overrides)[0]["model.architecture"] in ("conv", "linear")


def test_widths_are_those_of_the_lines():
    mask = torch.zeros(100, 100, dtype=torch.int16)
    mask[:, 10:16], mask[:, 40:48], mask[:, 70:73] = 1, 2, -1
    labels = recipes.profile_labels([mask], [8300, 600, 800, 0], ["ground", "six", "eight", "absent"], 1)
    assert (labels.thin, labels.rare, labels.is_mostly_thin, labels.has_no_up) == (["six"], [], False, True)
