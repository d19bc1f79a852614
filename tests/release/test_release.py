"""What the releases offered and learned. Their fixtures were written by them, and are never regenerated."""

import csv
import json
import shutil

import PIL
import pytest
from packaging.version import Version

import raytrain_jobs
from tests.release import curves, interface
from tests.release.curves import FIXTURES
from tests.support import history, status


def test_the_public_interface_is_all_there():
    now = interface.facts()
    released = (FIXTURES / "interface.txt").read_text().splitlines()
    assert len(released) > 1000
    for later in ("0.2.0", "0.3.0", "0.4.0", "0.5.0", "0.6.0"):  # each has what it added
        released += (FIXTURES.parent / f"release-{later}/interface.txt").read_text().splitlines()
    assert sorted(set(released) - set(now)) == []


@pytest.mark.parametrize("case", curves.CASES)
def test_a_job_learns_what_it_did(case, tiny_data, tmp_path):
    if curves.CASES[case][0] in ("segmentation", "counting") and Version(PIL.__version__) < Version("13"):
        pytest.skip("the curves are from shapes drawn by Pillow 13, and Pillow 11 draws other edges")
    found = curves.learned(curves.train(case, tiny_data, tmp_path))
    expected = json.loads((FIXTURES / "curves.json").read_text())[case]
    assert found["loss"] == pytest.approx(expected["loss"], rel=2e-3)
    assert found["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=2e-2)
    released = {name: found["metrics"][name] for name in expected["metrics"]}  # a later release may add some
    assert released == pytest.approx(expected["metrics"], rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("name", ["moved", "splats", "streamed"])
def test_a_run_of_0_6_0_is_scored_and_continues(tmp_path, name):
    kept = shutil.copytree(FIXTURES.with_name("release-0.6.0") / name, tmp_path / name)
    run, moved, unbroken = kept / "run", f"data.root={kept / 'data'}", json.loads((kept / "unbroken.json").read_text())
    best, scored = status(run)["best"]["metrics"], raytrain_jobs.eval(run, moved).metrics
    assert {metric: scored[metric] for metric in best} == pytest.approx(best, rel=1e-3)
    raytrain_jobs.train(run / "job.yaml", moved)
    assert [start["step"] > 0 for start in status(run)["starts"]] == [False, True]
    assert [loss for _, loss in history(run, "train", "loss")] == pytest.approx(unbroken["loss"], rel=1e-2)


def test_a_users_task_goes_through_every_command(tiny_data, tmp_path):
    data, code = tiny_data("custom"), f"run.code=[{FIXTURES}]"
    job = raytrain_jobs.init("mine:Colours", data, code, f"run.storage={tmp_path}", out=tmp_path / "mine.yaml").job
    assert raytrain_jobs.check(job).faults == []
    raytrain_jobs.train(job, "run.workers=0", "train.steps=20")
    run = raytrain_jobs.train(job, "run.workers=0", "train.steps=40").run
    assert raytrain_jobs.eval(run).metrics["accuracy"] == 1
    (table,) = raytrain_jobs.predict(run, data / "val", out=tmp_path / "out").files
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["class"] for row in rows] == ["green"] * 4 + ["red"] * 4
    predictor = raytrain_jobs.load(run)
    assert predictor.job["data"]["classes"] == ["green", "red"]
    assert predictor(data / "val/red/24.png")["shares"].argmax() == 1
