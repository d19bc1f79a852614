import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from raytrain_jobs import InputError
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.segmentation.augmentation import augment
from raytrain_jobs.tasks.segmentation.config import SegAugmentConfig
from raytrain_jobs.tasks.segmentation.masks import IGNORED

LABELS = np.array([[0, 1, 2, 255]] * 3, dtype=np.uint8)


def resolved(root, **data):
    task = build_task({"task": "segmentation", "data": {"root": str(root), **data}})
    return resolve_job(task)


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(path)


def write_pairs(root, image="images/{split}/{name}.png", mask="masks/{split}/{name}.png", labels=LABELS):
    for split, name in (("train", "a b"), ("train", "é.1"), ("val", "c")):
        save(root / image.format(split=split, name=name), np.zeros((3, 4, 3), np.uint8))
        save(root / mask.format(split=split, name=name), labels)


def test_real_camvid(shared):
    task = resolved(shared / "data/camvid/CamVid")
    assert (task.job.data.ignore, len(task.job.data.classes), task.job.data.classes[3]) == (11, 11, "road")
    assert (len(task.data.training_samples().names), len(task.data.scoring_samples("val").names)) == (150, 35)
    assert task.data.scoring_samples("val").load(0)["mask"].unique()[[0, -1]].tolist() == [IGNORED, 10]


def test_real_voc_keeps_palette_indices_and_warns_of_shared_images(shared, caplog):
    task = resolved(shared / "data/voc")
    samples = task.data.scoring_samples("val")
    stored = np.array(Image.open(shared / f"data/voc/VOC2012/SegmentationClass/{samples.names[0]}.png")).astype(int)
    assert samples.load(0)["mask"].tolist() == np.where(stored == 255, IGNORED, stored).tolist()
    assert (len(task.job.data.classes), len(samples.names)) == (21, 2)
    assert "In both train and val" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "a b\né.1".encode(),
        "\ufeffé.1 \r\n\r\na b\r\n".encode(),
        "a b\né.1\n".encode("utf-16"),
        "a b\n/JPEGImages/é.1.jpg /SegmentationClass/é.1.png\n".encode(),
    ],
)
def test_voc_lists_as_people_save_them(tmp_path, content):
    write_pairs(tmp_path, "JPEGImages/{name}.jpg", "SegmentationClass/{name}.png")
    lists = tmp_path / "ImageSets" / "Segmentation"
    lists.mkdir(parents=True)
    (lists / "train.txt").write_bytes(content)
    (lists / "val.txt").write_text("c")
    assert resolved(tmp_path).data.training_samples().names == ["a b", "é.1"]
    (lists / "val.txt").write_text("c\nlost")
    with pytest.raises(InputError, match=r"val\.txt lists lost"):
        resolved(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask", "labels"),
    [
        ("images/{split}/{name}.JPG", "masks/{split}/{name}_mask.PNG", LABELS),
        ("{split}/Images/{name}.png", "{split}/Labels/{name}.png", LABELS.astype(np.uint16)),
        ("images/{split}/{name}.png", "annotations/{split}/{name}.png", np.stack([LABELS] * 3, -1)),
    ],
)
def test_plain_folders(tmp_path, image, mask, labels):
    write_pairs(tmp_path, image, mask, labels)
    (tmp_path / image.format(split="train", name="._junk")).write_text("a resource fork")
    task = resolved(tmp_path)
    assert (len(task.job.data.classes), task.data.training_samples().names) == (3, ["a b", "é.1"])
    assert task.data.scoring_samples("val").load(0)["mask"].tolist() == [[0, 1, 2, IGNORED]] * 3


def test_the_ignore_value_can_be_set_and_255_can_be_a_class(tmp_path):
    write_pairs(tmp_path)
    assert resolved(tmp_path, classes=300).data.scoring_samples("val").load(0)["mask"][0].tolist() == [0, 1, 2, 255]
    assert resolved(tmp_path, classes=256, ignore=1).data.scoring_samples("val").load(0)["mask"][0, 1] == IGNORED


def test_validation_is_split_off_and_stays_put_as_images_are_added(tmp_path):
    def val_names(count, **data):
        for index in range(count):
            save(tmp_path / "images" / f"{index}.png", LABELS)
            save(tmp_path / "masks" / f"{index}.png", LABELS)
        task = resolved(tmp_path, **data)
        val, train = set(task.data.scoring_samples("val").names), set(task.data.training_samples().names)
        assert (len(val | train), val & train) == (count, set())
        return val

    assert len(val_names(2)) == 1
    assert val_names(60) == {name for name in val_names(100) if int(name) < 60}
    assert 40 < len(val_names(100, val_fraction=0.5)) < 60


@pytest.mark.parametrize(
    ("file", "values", "data", "sentence"),
    [
        (
            "masks/val/c.png",
            LABELS + 1,
            {"classes": 3},
            r"c\.png has the value 3, which is neither one of the 3 classes",
        ),
        ("masks/val/c.png", LABELS[:2], {}, r"c\.png is 4 x 2, but c\.png is 4 x 3"),
        ("masks/val/c.png", np.stack([LABELS, LABELS, 0 * LABELS], -1), {}, r"c\.png is a colour mask"),
        ("masks/val/c.png", LABELS // 2 * 60, {}, "has the value 60, 196, which is neither"),
        ("masks/val/c.png", LABELS * 0 + 255, {}, "Every pixel of the val masks is data.ignore"),
        ("masks/val/c.jpg", LABELS, {}, "differ only in their extension"),
        ("masks/val/c.png", LABELS, {"format": "voc"}, "voc: JPEGImages/"),
    ],
)
def test_faults_in_the_data_are_named_before_training(tmp_path, file, values, data, sentence):
    write_pairs(tmp_path)
    save(tmp_path / file, values)
    with pytest.raises(InputError, match=sentence):
        resolved(tmp_path, **data)


def test_orphans_are_reported(tmp_path, caplog):
    write_pairs(tmp_path)
    shutil.copy(tmp_path / "images/val/c.png", tmp_path / "images/val/unlabelled.png")
    assert resolved(Path(tmp_path)).data.scoring_samples("val").names == ["c"]
    assert "unlabelled" in caplog.text


def stripes():
    mask = (torch.arange(120) // 30).expand(80, 120)
    return {"image": (mask * 60).to(torch.uint8).expand(3, 80, 120), "mask": mask}


@pytest.mark.parametrize("method", ["resized_crop", "scale_crop"])
def test_augmented_images_and_masks_stay_aligned(method):
    torch.manual_seed(0)
    random.seed(0)
    for _ in range(30):
        sample = augment(stripes(), SegAugmentConfig(crop=64, method=method, aspect=[0.7, 1.4]))
        assert (sample["image"].shape, sample["mask"].shape) == ((3, 64, 64), (64, 64))
        agrees = (sample["image"][0] / 60).round() == sample["mask"]
        assert agrees[sample["mask"] != IGNORED].float().mean() > 0.98


def test_each_augmentation_setting_takes_effect():
    def plain(**changes):
        settings = {"crop": 120, "method": "scale_crop", "scale": [1.0, 1.0], "flip": 0.0} | changes
        sample = augment(stripes(), SegAugmentConfig(**settings))
        rows, columns = (sample["mask"] != IGNORED).any(1), (sample["mask"] != IGNORED).any(0)
        return sample["image"][:, rows][:, :, columns]

    assert torch.equal(plain(), stripes()["image"])
    assert torch.equal(plain(flip=1.0), stripes()["image"].flip(-1))
    assert plain(scale=[0.5, 0.5]).shape == (3, 40, 60)
    assert plain(scale=[0.5, 0.5], aspect=[4.0, 4.0]).shape == (3, 80, 30)
    assert not torch.equal(plain(color_jitter=0.5), stripes()["image"])


def test_a_voc_export_brings_its_own_classes_and_can_be_scored_whole(tmp_path):
    write_pairs(tmp_path, "JPEGImages/{name}.jpg", "SegmentationClass/{name}.png")
    (tmp_path / "class_names.txt").write_text("_background_\r\ncrack\r\nrust spot\r\n")
    task = resolved(tmp_path)
    assert task.job.data.classes == ["_background_", "crack", "rust spot"]
    assert task.data.scoring_samples("all").names == ["a b", "c", "é.1"]
