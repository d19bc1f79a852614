"""Folders of images: batches, continuing, buckets and workers."""

import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.inference import pipeline
from raytrain_jobs.inference.outputs import OutputFolder
from raytrain_jobs.tasks.common.band_predictor import BandPredictor
from tests.support import save_image, write
from tests.tasks.counting.test_points import read_rows


@pytest.fixture
def photos(tiny_data, tmp_path):
    """Enough for batches, of two sizes."""
    whole = np.array(Image.open(tiny_data("segmentation") / "images/val/val-000.png"))
    for number in range(70):
        save_image(tmp_path / f"in/{number:02d}.png", np.roll(whole, 3 * number, 1)[: 32 + 16 * (number % 5 == 0), :48])
    return tmp_path / "in"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def written_since(folder, act):
    for file in folder.rglob("*.png"):
        os.utime(file, (0, 0))
    act()
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*.png") if file.stat().st_mtime)


def test_batches_give_each_image_its_own_mask_and_overlay(trained, photos, tmp_path):
    write(photos / "33.png", "damaged")
    result, alone = raytrain_jobs.predict(trained("segmentation"), photos, out=tmp_path / "out"), []
    assert (len(result.files), result.unreadable) == (69, ["33.png"])
    predictor = raytrain_jobs.load(trained("segmentation"))
    for file in result.files:
        alone.append(predictor(photos / file.name)["mask"])
        mask = Image.open(file)
        assert np.array_equal(mask, alone[-1])
        expected = np.array(Image.open(photos / file.name)) // 2 + np.array(mask.convert("RGB")) // 2
        assert np.array_equal(Image.open(file.parent / "overlays" / file.name), expected)
    assert len({mask.tobytes() for mask in alone}) > 10


@pytest.mark.parametrize(("most_bytes", "most_ahead"), [(30_000, 6), (5_000, 1)])
def test_the_images_that_are_decoded_ahead_stay_within_their_limit(
    trained, photos, tmp_path, monkeypatch, most_bytes, most_ahead
):
    """An image has 4,608 or 6,912 bytes. Beside those ahead, two are in the batch."""
    monkeypatch.setattr(pipeline, "_MOST_BYTES_AHEAD", most_bytes)
    waiting, read, predict = [0], BandPredictor.read, BandPredictor.predict_images
    monkeypatch.setattr(BandPredictor, "read", lambda *given: (waiting.append(1), read(*given))[1])
    monkeypatch.setattr(
        BandPredictor, "predict_images", lambda *given: (waiting.append(-len(given[1])), predict(*given))[1]
    )
    raytrain_jobs.predict(trained("segmentation"), photos, out=tmp_path / "out", no_overlays=True)
    assert (max(np.cumsum(waiting)) <= most_ahead + 2, waiting.count(1)) == (True, 70)


def test_an_interrupted_prediction_continues_to_the_same_files(trained, photos, tmp_path, monkeypatch):
    run, out, real = trained("counting"), tmp_path / "out", OutputFolder.write
    whole = raytrain_jobs.predict(run, photos, out=tmp_path / "whole", points=True)

    def until_full(self, name, content):
        if name == "overlays/50.png":
            raise OSError("No space left on device")
        real(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(OutputFolder, "write", until_full)
        raytrain_jobs.predict(run, photos, out=out, points=True)
    again = written_since(out, lambda: raytrain_jobs.predict(run, photos, out=out, points=True))
    assert again == [f"overlays/{number}.png" for number in range(50, 70)]
    for table in whole.files:
        found, expected = read_rows(out / table.name), read_rows(table)
        assert [row["image"] for row in found] == [row["image"] for row in expected]
        column = list(expected[0])[-1]
        assert [float(row[column]) for row in found] == pytest.approx(
            [float(row[column]) for row in expected], abs=0.02
        )


def test_only_what_has_changed_is_predicted_again(trained, tiny_data, tmp_path, capsys):
    images, out = shutil.copytree(tiny_data("segmentation") / "images/val", tmp_path / "in"), tmp_path / "out"
    run, names = trained("segmentation"), ["val-000.png", "val-001.png", "val-002.png"]

    def again(*overrides, run=run, **options):
        results = []
        written = written_since(
            out, lambda: results.append(raytrain_jobs.predict(run, images, *overrides, out=out, **options))
        )
        assert [file.name for file in results[0].files] == names
        return [name for name in written if "/" not in name]

    assert (again(), again()) == (names, [])
    assert "3 of 3 are already predicted" in capsys.readouterr().err
    (out / "overlays/val-001.png").unlink()
    shutil.copy(images / "val-000.png", images / "val-002.png")
    assert again() == names[1:]
    assert again(fresh=True) == names
    assert again("model.flip=true") == names
    assert again(no_overlays=True) == names
    assert not list(out.glob("overlays/*"))
    other = raytrain_jobs.train(run / "job.yaml", "name=other", "train.steps=1", f"run.storage={tmp_path}").run
    assert again(run=other, no_overlays=True) == names
    write(out / ".predicted", "[damaged")
    assert again(run=other, no_overlays=True) == names


def test_a_deleted_table_is_filled_again(trained, tiny_data, tmp_path):
    images = tiny_data("counting") / "images"
    (table,) = raytrain_jobs.predict(trained("counting"), images, out=tmp_path, no_overlays=True).files
    rows = read_rows(table)
    table.unlink()
    assert read_rows(*raytrain_jobs.predict(trained("counting"), images, out=tmp_path, no_overlays=True).files) == rows
    assert list(contents(tmp_path)) == ["counts.csv"]


def test_a_bucket_gets_the_files_of_a_disk_and_keeps_a_users_own(trained, tiny_data, tmp_path, bucket):
    run, images = trained("segmentation"), tiny_data("segmentation") / "images/val"
    options = {"probabilities": True, "polygons": "coco"}
    raytrain_jobs.predict(run, images, out=tmp_path / "out", **options)
    result = raytrain_jobs.predict(run, images, out=bucket.at("out"), **options)
    assert {name: bucket.get(f"out/{name}") for name in contents(tmp_path / "out")} == contents(tmp_path / "out")
    assert (result.out, result.files[-1]) == (bucket.at("out"), bucket.at("out/val-002.png"))
    bucket.server.requests.clear()
    assert raytrain_jobs.predict(run, images, out=bucket.at("out"), **options) == result
    assert {method for method, _, _ in bucket.server.requests} <= {"GET", "HEAD"}
    raytrain_jobs.predict(run, images, out=bucket.at("out"))
    assert not [key for key in bucket.objects() if key.endswith(".npy")]
    bucket.put("out/val-001.png", (images / "val-001.png").read_bytes())
    with pytest.raises(InputError, match=r"val-001\.png exists and is not an earlier prediction"):
        raytrain_jobs.predict(run, images, out=bucket.at("out"))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_workers_write_into_a_bucket_what_one_process_writes(trained, photos, tmp_path, s3_bucket, monkeypatch):
    run, real, by_driver = trained("counting"), OutputFolder.write, set()
    raytrain_jobs.predict(run, photos, "run.cpus=1", out=tmp_path / "out", points=True)
    monkeypatch.setattr(OutputFolder, "write", lambda *given: (by_driver.add(given[1]), real(*given)))
    raytrain_jobs.predict(run, photos, "run.cpus=1", out=s3_bucket.at("out"), points=True, workers=2)
    assert {name: s3_bucket.get(f"out/{name}") for name in contents(tmp_path / "out")} == contents(tmp_path / "out")
    assert {name for name in by_driver if not name.startswith(".")} == {"counts.csv", "points.csv"}


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_eval_on_workers_gives_the_scores_and_pictures_of_one_process(trained, tmp_path):
    runs = [shutil.copytree(trained("segmentation"), tmp_path / name) for name in ("one", "two")]
    one, two = (
        raytrain_jobs.eval(run, "run.cpus=1", split="all", workers=n) for run, n in zip(runs, (0, 2), strict=True)
    )
    assert (two.metrics, two.table, two.worst) == (one.metrics, one.table, one.worst)
    assert contents(two.scores_file.parent) == contents(one.scores_file.parent)
    lowest = sorted(float(row["miou"]) for row in read_rows(two.scores_file))[:5]
    assert [row["miou"] for row in two.worst] == pytest.approx(lowest)
    assert len(list(two.scores_file.parent.glob("*.png"))) == 5 < two.samples


def test_two_inputs_never_share_an_output(trained, tmp_path):
    for name in ("a.png", "a.jpg", "a.png.jpg"):
        save_image(tmp_path / "photos" / name, np.zeros((32, 32, 3), np.uint8))
    with pytest.raises(InputError, match=r"a\.png and a\.png\.jpg .* the same output file"):
        raytrain_jobs.predict(trained("segmentation"), tmp_path / "photos", out=tmp_path / "out")


def test_running_out_of_memory_names_a_key_that_predict_takes(trained, photos, tmp_path):
    run = trained("segmentation")
    advice = r"^Out of memory; add a lower model\.window to the command\.$"
    with (
        patch.object(torch.nn.Conv2d, "forward", side_effect=MemoryError),
        pytest.raises(raytrain_jobs.RunError, match=advice),
    ):
        raytrain_jobs.predict(run, photos, out=tmp_path / "out")
