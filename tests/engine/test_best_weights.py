"""The best weights, their score and their report stay true to each other and to the labels."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.storage.folder import RunFolder
from tests.support import REPOSITORY, before_step, history, status, train_until, weights, write
from tests.toy import ToyTask

HERE = "tests.engine.test_best_weights"


class Shifted(ToyTask):
    """A file can move the label of the second validation sample."""

    def scoring_samples(self, split):
        samples, file = super().scoring_samples(split), self.root / "shift"

        def load(index):
            sample = samples.load(index)
            return sample | {"y": sample["y"] + (float(file.read_text()) if index == 1 and file.exists() else 0)}

        return type(samples)(samples.names, load)


@pytest.fixture
def editable(tiny_job, tiny_data, tmp_path):
    def job(name):
        values = tiny_job(name)
        values["data"]["root"] = str(shutil.copytree(tiny_data(name), tmp_path / "data"))
        return values

    return job


def assert_best_is_true(run):
    assert status(run)["best"]["metrics"] == pytest.approx(raytrain_jobs.eval(run).metrics, rel=1e-4)
    assert json.loads((run / "validation/summary.json").read_text())["step"] == raytrain_jobs.eval(run).step


def test_corrected_masks_are_named_and_the_best_weights_are_scored_again(editable, tmp_path, capsys):
    job = editable("segmentation")
    first = raytrain_jobs.train(job, "train.steps=30")
    unchanged = tmp_path / "data/masks/val/val-000.png"
    Image.open(unchanged).copy().save(unchanged, compress_level=1)
    for path in (tmp_path / f"data/masks/val/val-00{number}.png" for number in (1, 2)):
        Image.fromarray(np.array(Image.open(path))[::-1, ::-1] % 4).save(path)
    capsys.readouterr()
    assert raytrain_jobs.train(job, "train.steps=30") == first
    assert "the val labels of val-001, val-002 have changed. Its scores are from the old" in capsys.readouterr().err

    longer = raytrain_jobs.train(job, "train.steps=32")
    assert "of step 30, were scored again" in capsys.readouterr().err
    assert longer.best_metrics["miou"] < first.best_metrics["miou"] - 0.02
    assert_best_is_true(longer.run)
    raytrain_jobs.train(job, "train.steps=34")
    assert not re.search("changed|scored again", capsys.readouterr().err)


def test_labels_of_a_users_task_that_change_while_it_trains(toy_job, tmp_path, capsys):
    overrides = (f"task={HERE}:Shifted", "train.steps=40", "train.validate_every=4", "train.early_stopping=2")
    with before_step(10, lambda: write(tmp_path / "shift", "-9")):
        result = raytrain_jobs.train(toy_job, *overrides, "data.val_count=3", "optimizer.lr=0.005")
    assert "The labels or inputs of the val samples held-out-1 have changed" in capsys.readouterr().err
    scores = dict(history(result.run, "val", "mse"))
    assert scores[12] > scores[8]
    assert result.step > 16  # else the old labels' score has stopped it early
    assert_best_is_true(result.run)


def test_a_counting_run_whose_training_labels_changed_gives_the_cause_and_a_fix_that_works(editable, tmp_path, capsys):
    job = editable("counting")
    run = raytrain_jobs.train(job).run
    (table,) = (tmp_path / "data").glob("*.csv")
    rows = table.read_text().splitlines()
    rows.remove(next(row for row in rows if "train-003" in row))
    table.write_text("\n".join([rows[0], *reversed(rows[1:])]))
    with pytest.raises(InputError, match=r"the train labels of \S*train-003\S* have changed\. With them") as refusal:
        raytrain_jobs.train(job, "train.steps=10")
    assert f"train {run / 'job.yaml'}, with your overrides" in str(refusal.value)
    capsys.readouterr()
    assert raytrain_jobs.train(run / "job.yaml", "train.steps=10").step == 10
    assert "train-003" in capsys.readouterr().err


def test_a_moved_camera_is_named(editable, tmp_path, capsys):
    job = editable("rendering")
    raytrain_jobs.train(job)
    cameras = json.loads((file := tmp_path / "data/transforms_val.json").read_text())
    cameras["frames"][1]["transform_matrix"][0][3] += 0.5
    write(file, cameras)
    assert_best_is_true(raytrain_jobs.train(job, "train.steps=9").run)
    assert "the val labels of val/r_1 have changed" in capsys.readouterr().err


def test_a_run_without_a_record_of_its_labels_continues_with_a_true_best(tmp_path):
    kept = shutil.copytree(REPOSITORY / "tests/fixtures/format-1/segmentation", tmp_path / "kept")
    mask = kept / "data/masks/val/val-000.png"
    Image.fromarray(np.full_like(np.array(Image.open(mask)), 3)).save(mask)
    result = raytrain_jobs.train(kept / "run/job.yaml", f"data.root={kept / 'data'}")
    assert result.step == 6
    assert_best_is_true(result.run)


def test_a_search_is_not_continued_on_other_labels(editable, tmp_path):
    from raytrain_jobs.engine.run_setup import resolve_job
    from raytrain_jobs.storage.records import Trial, write_search
    from raytrain_jobs.tasks import build_task
    from raytrain_jobs.tuning.study import open_search

    job = editable("segmentation") | {"tune": {"space": {"optimizer.lr": {"grid": [0.1]}}}}
    written, folder = build_task(job).job, RunFolder.at(tmp_path / "runs/segmentation")
    task = resolve_job(build_task(job))
    search = open_search(task, written, folder, fresh=False)
    search.trials.append(Trial(name="trial-000", params={}, curve=[(8, 0.5)]))
    write_search(folder, search)
    shutil.copy(tmp_path / "data/masks/val/val-000.png", tmp_path / "data/masks/val/val-002.png")
    with pytest.raises(InputError, match="the val labels of val-002 have changed"):
        raytrain_jobs.tune(job)


WORSENING = ("train.steps=12", "train.validate_every=4", "optimizer={name: sgd, lr: 0.02}", "schedule={name: constant}")


class Worsening(ToyTask):
    """Its best validation is that of step 4."""

    def adapt(self, model, step):
        if step >= 4:
            model.head.bias.data += 2


@pytest.mark.parametrize("damage", ["deleted", "cut short", "flipped"])
def test_lost_best_weights_are_not_replaced_in_silence(toy_job, tmp_path, capsys, damage):
    overrides, best = (f"task={HERE}:Worsening", *WORSENING), tmp_path / "runs/toy/weights/best.safetensors"
    train_until(6, toy_job, *overrides)
    content = best.read_bytes()
    if damage == "deleted":
        best.unlink()
    else:
        best.write_bytes(
            content[:-8] if damage == "cut short" else content[:-5] + bytes([content[-5] ^ 64]) + content[-4:]
        )
    capsys.readouterr()
    run = raytrain_jobs.train(toy_job, *overrides).run
    sentence = "has been edited or damaged" if damage == "flipped" else r"(is missing|was damaged).* step 4 are lost"
    assert re.search(rf"best\.safetensors {sentence}", capsys.readouterr().err)
    assert [path.read_bytes() for path in run.glob("damaged/best-*")] == [content[:-8]] * (damage == "cut short")
    assert_best_is_true(run)


def test_lost_best_weights_come_back_where_the_last_are_the_same(toy_job, capsys):
    first = raytrain_jobs.train(toy_job, "train.validate_every=12")
    expected = weights(first.run, "best")
    (first.run / "weights/best.safetensors").unlink()
    assert raytrain_jobs.train(toy_job, "train.validate_every=12") == first
    assert "restored from the last weights" in capsys.readouterr().err
    torch.testing.assert_close(weights(first.run, "best"), expected, rtol=0, atol=0)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("after", ["weights/best.safetensors", "run.json", ".png"])
def test_a_kill_while_the_best_is_written_leaves_no_report_of_other_weights(tiny_job, tmp_path, monkeypatch, after):
    job, run = tiny_job("rendering"), tmp_path / "runs/rendering"
    overrides, write_file, written = ("train.validate_every=4", "run.checkpoint_every=2"), RunFolder.write, []

    def write_and_die(folder, name, content):
        write_file(folder, name, content)
        written.append(name)
        if written.count("weights/best.safetensors") == 2 and name.endswith(after):
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunFolder, "write", write_and_die)
        raytrain_jobs.train(job, *overrides)
    page = raytrain_jobs.report(run, out=tmp_path / "page.html").out.read_text()
    assert raytrain_jobs.eval(run).step == 8
    assert "Best validation, at step 8" in page
    assert "Worst samples" not in page
    raytrain_jobs.train(job, *overrides)
    assert_best_is_true(run)
    assert "Worst samples" in (run / "report.html").read_text()
