"""Names that people's files really have."""

import json
import os
import shutil

import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from tests.support import history

LONG, LATIN_1 = "图" * 60, os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize("name", [LONG, LATIN_1], ids=["long", "latin-1"])
def test_any_name_that_a_disk_takes_is_trained_scored_and_predicted(tiny_job, tiny_data, tmp_path, name):
    data = shutil.copytree(tiny_data("segmentation"), tmp_path / "data")
    for path in list(data.glob("*/val/*.png")):
        (path.parent / name).mkdir(exist_ok=True)
        path.rename(path.parent / name / f"{path.stem[-1]}{name}.png")
    job = tiny_job("segmentation")
    plain = raytrain_jobs.train(job, "name=plain")
    result = raytrain_jobs.train(job, f"data.root={data}")
    assert result.metrics == plain.metrics
    assert sorted(path.read_bytes() for path in result.previews) == sorted(path.read_bytes() for path in plain.previews)
    assert raytrain_jobs.train(job, f"data.root={data}", "train.steps=9").step == 9
    assert len(list(raytrain_jobs.eval(result.run).scores_file.parent.glob("*.png"))) == 3
    masks = raytrain_jobs.predict(result.run, data / "images/val", out=tmp_path / name).files
    assert masks == [tmp_path / name / name / f"{number}{name}.png" for number in range(3)]


def test_a_class_whose_name_is_not_utf_8(tiny_job, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data("custom"), tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / LATIN_1)
    job = tiny_job("custom")
    raytrain_jobs.train(job, f"data.root={data}", "train.steps=4")
    run = raytrain_jobs.train(job, f"data.root={data}", "train.steps=40").run
    assert history(run, "val", "accuracy")[-1] == (40, raytrain_jobs.eval(run).metrics["accuracy"])
    assert raytrain_jobs.load(run).job["data"]["classes"] == [LATIN_1, "green"]
    (table,) = raytrain_jobs.predict(run, data / "val", out=tmp_path / f"{LATIN_1} out").files
    assert len(table.read_text().splitlines()) == 9
    with pytest.raises(InputError, match="must be UTF-8 text; rename"):
        raytrain_jobs.train(job, f"run.storage={tmp_path / LATIN_1}")
    with pytest.raises(InputError, match=r"not UTF-8 text.*rename"):
        raytrain_jobs.eval(run.rename(tmp_path / LATIN_1))


@pytest.mark.parametrize("name", ["thumbs", ".22 calibre"])
@pytest.mark.slow
def test_a_class_named_like_a_thumbnail_folder_is_said_and_can_be_read(
    store, tiny_job, tiny_data, tmp_path, capsys, name
):
    data = shutil.copytree(tiny_data("custom"), tmp_path / "data")
    for split in ("train", "val"):
        shutil.copytree(data / split / "red", data / split / name)
    job = tiny_job("custom")
    job["data"]["root"] = store.upload(data)
    (said,) = raytrain_jobs.check(job).assumptions
    assert said.startswith(f"Folders named {name} are passed over")
    capsys.readouterr()
    without = raytrain_jobs.train(job, "train.steps=2", "name=without").run
    assert said in capsys.readouterr().err

    fix = said.partition(" set ")[2].removesuffix(".")
    run = raytrain_jobs.train(job, "train.steps=2", fix, "run.loader_processes=1").run
    assert [len(json.loads((one / "samples.json").read_text())["train"]) for one in (without, run)] == [24, 36]
    assert "passed over" not in capsys.readouterr().err
    assert raytrain_jobs.eval(run).samples == 12
    for overrides, rows in [((), 8), ((fix,), 12)]:
        (table,) = raytrain_jobs.predict(without, data / "val", *overrides, out=tmp_path / "out").files
        assert len(table.read_text().splitlines()) == 1 + rows


def test_also_read_takes_only_names_that_would_be_passed_over(toy_job):
    with pytest.raises(InputError, match=r"data\.also_read has 'train/thumbs'"):
        raytrain_jobs.train(toy_job, "data.also_read=[train/thumbs]")
