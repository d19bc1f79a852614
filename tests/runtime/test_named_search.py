"""Searchers and schedulers that a job names, and repeats, on real Ray Tune."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from bs4 import BeautifulSoup
from ray.tune.schedulers import FIFOScheduler

import raytrain_jobs
from tests.support import assert_same_weights, status

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def job(toy_job):
    return toy_job | {"optimizer": {"name": "sgd", "lr": 0.01}, "train": {"steps": 16, "validate_every": 4}}


class StopsAt(FIFOScheduler):
    def __init__(self, step, notes):
        super().__init__()
        self.step, self.notes = step, notes

    def on_trial_result(self, tune_controller, trial, result):
        with Path(self.notes).open("a") as file:
            print(json.dumps([trial.config["name"], result["step"], result[self.metric]]), file=file)
        return self.STOP if result["step"] >= self.step else self.CONTINUE


@pytest.mark.slow
@pytest.mark.long
def test_a_named_scheduler_decides_and_learns_of_earlier_trials_when_the_search_continues(job, tmp_path):
    notes = tmp_path / "notes"
    job["tune"] = {
        "search": "ray.tune.search.optuna:OptunaSearch",
        "search_options": {"seed": 3},
        "scheduler": f"{__name__}:StopsAt",
        "scheduler_options": {"step": 8, "notes": str(notes)},
        "concurrency": 1,
        "space": {"optimizer.lr": {"log_uniform": [0.001, 0.05]}},
    }
    raytrain_jobs.tune(job, "tune.trials=2")
    first = notes.read_text()
    notes.unlink()
    result = raytrain_jobs.tune(job, "tune.trials=3")
    assert [(t["state"], t["step"]) for t in result.trials] == [("finished", 16), ("stopped", 8), ("stopped", 8)]
    assert len({trial["params"]["optimizer.lr"] for trial in result.trials}) == 3
    assert notes.read_text().startswith(first)
    recorded = json.loads((result.run / "search.json").read_text())["trials"]
    assert [json.loads(line) for line in notes.read_text().splitlines()] == [
        [trial["name"], *point] for trial in recorded for point in trial["curve"][:2]
    ]
    assert [len(status(trial["run"])["starts"]) for trial in result.trials] == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.long
def test_hyperband_pauses_trials_which_lose_nothing(job):
    job["tune"] = {
        "scheduler": "ray.tune.schedulers:HyperBandScheduler",
        "scheduler_options": {"reduction_factor": 2},
        "space": {"optimizer.lr": {"grid": [1e-6, 1e-4, 0.03, 1e-5, 0.02, 0.015, 2e-6, 0.025]}},
    }
    trials = raytrain_jobs.tune(job, "run.cpus=2").trials  # so one runs at a time
    assert {trial["state"] for trial in trials} == {"finished", "stopped"}
    paused = [trial for trial in trials if trial["state"] == "finished" and len(status(trial["run"])["starts"]) > 1]
    assert paused
    rate = paused[0]["params"]["optimizer.lr"]
    assert rate > 0.01
    alone = raytrain_jobs.train(job, "name=alone", f"optimizer.lr={rate}", "run.cpus=2")
    assert_same_weights(paused[0]["run"], alone.run)


@pytest.mark.slow
@pytest.mark.long
def test_repeats_tell_a_gain_from_the_noise_of_seeds(job):
    space = {"optimizer.lr": {"grid": [0.02]}}
    job["tune"] = {"scheduler": None, "concurrency": 2, "repeats": 3, "finalists": 1, "space": space}
    result = raytrain_jobs.tune(job, "optimizer.lr=1e-5")

    def mean(rate):
        runs = (raytrain_jobs.train(job, f"name={rate}-{s}", f"optimizer.lr={rate}", f"seed={s}") for s in (1, 2, 3))
        return fmean(run.best_metrics["mse"] for run in runs)

    assert result.verdict["means"] == pytest.approx({"as-written": mean(1e-5), "trial-001": mean(0.02)})
    assert "exceeds the noise" in result.verdict["sentence"]
    assert result.verdict["sentence"] in BeautifulSoup((result.run / "report.html").read_text(), "html.parser").text
    assert raytrain_jobs.tune(job, "optimizer.lr=1e-5") == result
