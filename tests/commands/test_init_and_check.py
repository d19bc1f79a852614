import json
import shutil

import numpy as np
import pytest
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.tasks.segmentation import masks
from tests.support import resolved, save_image, write

# The recipes are shrunk, and the backbone's download left out; the data's settings are as `init` wrote them.
QUICK = {
    "segmentation": ("model.backbone=test_resnet", "model.pretrained=false", "data.augment.crop=64"),
    "counting": ("model.backbone=test_resnet", "model.pretrained=false", "data.augment.crop=64", "model.stages=3"),
    "rendering": ("data.scale=0.1", "train.batch_size=256"),
}


@pytest.mark.parametrize(
    ("task", "folder", "format"),
    [
        ("segmentation", "voc", "voc"),
        ("segmentation", "formats/ade20k", "ade20k"),
        ("segmentation", "formats/camvid_colour", "folders"),
        ("segmentation", "formats/coco_rle", "coco"),
        ("counting", "shanghaitech/part_A", "shanghaitech"),
        ("counting", "formats/shanghaitech_final/part_B_final", "shanghaitech"),
        ("rendering", "fox", "transforms"),
        ("rendering", "fern", "colmap"),
        ("rendering", "cesium_man", "zju_mocap"),
    ],
)
@pytest.mark.slow
def test_real_samples_go_through_init_check_and_training(shared, tmp_path, monkeypatch, task, folder, format):
    monkeypatch.chdir(tmp_path)
    written = raytrain_jobs.init(task, shared / "data" / folder)
    checked = raytrain_jobs.check(written.job)
    assert (written.format, written.faults, checked.faults) == (format, 0, [])
    assert np.array(Image.open(checked.sheet)).std() > 10
    assert raytrain_jobs.train(written.job, *QUICK[task], "train.steps=2", "run.workers=0", "run.cpus=1").step == 2


def test_init_says_what_it_assumed_and_overwrites_nothing(tmp_path):
    root = tmp_path / "my data: #1"
    for number in range(12):
        save_image(root / f"images/{number}.png", np.zeros((70, 90, 3), np.uint8))
        save_image(root / f"masks/{number}.png", 255 * np.eye(70, 90, dtype=np.uint8))
    result = raytrain_jobs.init("segmentation", root, "optimizer.name=sgd", out=tmp_path / "ships.yaml")
    job = read_job(result.job)
    assert (job["data"]["root"], job["data"]["mask_values"], job["data"]["classes"]) == (
        str(root),
        "binary",
        ["background", "foreground"],
    )
    assert (job["name"], job["data"]["augment"]["crop"], job["optimizer"]) == ("ships", 64, {"name": "sgd"})
    assert "# - The masks are black and white" in result.job.read_text()
    assert any(text.startswith("Validating on") for text in result.assumptions)
    with pytest.raises(InputError, match=r"ships\.yaml exists"):
        raytrain_jobs.init("segmentation", root, out=result.job)


@pytest.fixture
def copy_of(tiny_job, tiny_data, tmp_path):
    def copy(name):
        job = tiny_job(name)
        job["data"]["root"] = str(root := shutil.copytree(tiny_data(name), tmp_path / "data"))
        return job, root

    return copy


def by_name(findings):
    found = {}
    for finding in findings:
        name = "/".join(finding.file.split("/")[-2:])
        found[name] = found.get(name, "") + finding.message
    return found


def test_check_reports_all_faults_of_a_segmentation_set_at_once(copy_of, tmp_path, capsys):
    job, root = copy_of("segmentation")
    job["data"]["classes"] = ["ground", "disc", "box", "triangle", "unicorn"]
    write(root / "images/train/train-000.png", (root / "images/train/train-000.png").read_bytes()[:3000])
    write(root / "masks/train/train-001.png", "")
    save_image(root / "masks/train/train-002.png", np.zeros((5, 7), np.uint8))
    save_image(root / "masks/train/train-003.png", np.full((96, 96), 9, np.uint8))
    (root / "masks/train/train-004.png").unlink()
    (root / "images/train/train-005.png").unlink()
    save_image(root / "images/val/val-000.png", Image.open(root / "images/train/train-006.png"), compress_level=0)
    result = raytrain_jobs.check(job)
    faults, warnings = by_name(result.faults), by_name(result.warnings)
    assert faults.keys() == {f"train/train-00{number}.png" for number in range(4)}
    for number, sentence in enumerate(
        ["truncated", "in no known format", "is 7 x 5, but train-002.png is 96 x 96", "has the value 9"]
    ):
        assert sentence in faults[f"train/train-00{number}.png"]
    assert "for want of a mask" in warnings["train/train-004.png"]
    assert "for want of an image" in warnings["train/train-005.png"]
    assert "same image is in both train and val" in warnings["val/val-000.png"] == warnings["train/train-006.png"]
    assert "no pixels" in warnings["unicorn"]
    assert [row["val images"] for row in result.statistics] == [3, 3, 3, 3, 0]

    with pytest.raises(SystemExit, match="2"):
        main(["check", str(write(tmp_path / "job.yaml", job)), "--json"])
    assert len(json.loads(capsys.readouterr().out)["faults"]) == 4
    with pytest.raises(InputError, match=r"(?s)train-001.*train-002.*train-003"):
        raytrain_jobs.train(job)


def test_one_stray_value_does_not_become_two_hundred_classes(copy_of):
    job, root = copy_of("segmentation")
    save_image(root / "masks/train/train-003.png", np.full((96, 96), 200, np.uint8))
    assert "has the value 200" in by_name(raytrain_jobs.check(job).faults)["train/train-003.png"]


def test_check_reports_all_faults_of_a_counting_set_at_once(copy_of):
    job, root = copy_of("counting")
    rows = "train-001.png,500,3,train\nlost.png,1,1,train\nlost.png,2,2,train\ntrain-002.png,abc,3,train\n"
    write(root / "points.csv", (root / "points.csv").read_text() + rows)
    write(root / "images/train-003.png", "")
    result = raytrain_jobs.check(job)
    messages = " ".join(fault.message for fault in result.faults)
    assert (
        len(result.faults),
        messages.count("'lost.png'"),
        "'abc' for x" in messages,
        "train-003.png" in messages,
    ) == (3, 1, True, True)
    assert by_name(result.warnings) == {"images/train-001.png": "Points outside the image count at its nearest edge."}
    assert [(row["split"], row["images"]) for row in result.statistics] == [("train", 23), ("val", 5)]


def test_check_finds_poses_that_are_not_rigid(copy_of):
    job, root = copy_of("rendering")
    content = json.loads((root / "transforms_train.json").read_text())
    for number, factors in (
        (1, [1.3, 1, 1, 1]),
        (2, [-1, 1, 1, 1]),
        (3, [2, 2, 2, 1]),
    ):  # the last only has other units
        content["frames"][number]["transform_matrix"] = (
            np.array(content["frames"][number]["transform_matrix"]) * factors
        ).tolist()
    write(root / "transforms_train.json", content)
    faults = by_name(raytrain_jobs.check(job).faults)
    assert {name: "is not rigid" in message for name, message in faults.items()} == {
        "train/r_1.png": True,
        "train/r_2.png": True,
    }


def test_check_finds_a_body_that_misses_its_masks(copy_of):
    job, root = copy_of("body")
    np.save(root / "vertices/2.npy", np.load(root / "vertices/2.npy") + np.array([0, 0, 1.5]))
    faults = by_name(raytrain_jobs.check(job).faults)
    assert {name.split("/")[1] for name in faults} == {"000002.png"}
    assert all("of the body's vertices fall inside" in message for message in faults.values())


def test_the_scan_is_cached_until_a_file_changes(copy_of, monkeypatch):
    _, root = copy_of("segmentation")
    resolved("segmentation", root)
    counted, count = [], masks.count_values
    monkeypatch.setattr(masks, "count_values", lambda mask: counted.append(mask.max()) or count(mask))
    resolved("segmentation", root)
    assert counted == []
    save_image(root / "masks/train/train-003.png", np.full((96, 96), 4, np.uint8))
    assert (len(resolved("segmentation", root).job.data.classes), counted) == (5, [4])


def test_a_long_scan_shows_its_progress(copy_of, monkeypatch, capsys):
    job, _ = copy_of("segmentation")
    monkeypatch.setattr("raytrain_jobs.console.progress._SECONDS_BETWEEN_COUNTS", 0)
    monkeypatch.setattr("raytrain_jobs.data.scan._CHUNK", 10)
    raytrain_jobs.check(job)
    assert "Reading masks: 20 of 27" in capsys.readouterr().err
