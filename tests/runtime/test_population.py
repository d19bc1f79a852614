"""Population-based training on real Ray Tune."""

import json
import subprocess

import pytest
import ray
from bs4 import BeautifulSoup

import raytrain_jobs
from raytrain_jobs.config.text_files import dump_yaml
from tests.runtime.leaks import require_all_back
from tests.support import COMMAND, assert_same_weights, history, status, wait_for
from tests.toy import happened

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def job(toy_job):
    """Four trials on a cluster of three CPUs. The job as written hardly learns."""
    space = {"optimizer.lr": {"log_uniform": [0.01, 0.05]}}
    return toy_job | {
        "task": "tests.runtime.test_search:Watched",
        "optimizer": {"name": "sgd", "lr": 1e-6},
        "schedule": {"name": "constant"},
        "train": {"steps": 16, "validate_every": 4, "exact": True},
        "tune": {"scheduler": "pbt", "trials": 4, "space": space},
    }


@pytest.mark.slow
def test_weak_trials_take_strong_weights_and_train_replays_the_best_schedule(job):
    result = raytrain_jobs.tune(job, "run.log_every=1")
    assert [trial["state"] for trial in result.trials] == ["finished"] * 4
    assert [takeover["step"] for takeover in result.takeovers] == [4, 8, 12]
    assert result.takeovers[0]["trial"] == "trial-000"
    alone = raytrain_jobs.train(job, "name=alone").best_metrics["mse"]
    assert result.trials[0]["score"] < alone / 2

    last = result.takeovers[-1]
    taker, donor = (result.run / "trials" / last[role] for role in ("trial", "donor"))
    assert history(taker, "train", "loss")[:12] == history(donor, "train", "loss")[:12]
    assert [rate for _, rate in history(taker, "train", "lr")[12:]] == [last["params"]["optimizer.lr"]] * 4
    assert_same_weights(raytrain_jobs.train(taker / "job.yaml", "name=taker").run, taker)
    replayed = raytrain_jobs.train(result.best_job)
    assert_same_weights(replayed.run, result.best["run"])
    assert replayed.best_metrics["mse"] == result.best["score"] == raytrain_jobs.eval(result.run).metrics["mse"]

    page = BeautifulSoup((result.run / "report.html").read_text(), "html.parser")
    rows = page.find("h2", string="Who took from whom").find_next("table").find_all("tr")[1:]
    assert [[cell.get_text(strip=True) for cell in row.find_all("td")[:3]] for row in rows] == [
        [str(one["step"]), one["trial"], one["donor"]] for one in result.takeovers
    ]


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_population_ends_as_an_unbroken_one(job, tmp_path):
    (tmp_path / "job.yaml").write_text(dump_yaml(job))
    (hold := tmp_path / "hold-trial-002-9").touch()
    address = ray.get_runtime_context().gcs_address
    with subprocess.Popen([*COMMAND, "tune", tmp_path / "job.yaml", f"run.address={address}"]) as driver:
        try:
            wait_for(lambda: happened(job), 200)
        finally:
            driver.kill()
    require_all_back()
    hold.unlink()
    assert json.loads((tmp_path / "runs/toy/search.json").read_text())["judged_step"] == 8
    continued = raytrain_jobs.tune(tmp_path / "job.yaml", "tune.concurrency=1")
    unbroken = raytrain_jobs.tune(job, "name=unbroken", "tune.concurrency=1")
    assert continued.takeovers == unbroken.takeovers
    for one, other in zip(continued.trials, unbroken.trials, strict=True):
        assert_same_weights(one["run"], other["run"])
        assert history(one["run"], "val", "mse") == history(other["run"], "val", "mse")


@pytest.mark.slow
@pytest.mark.long
def test_a_population_of_two_workers_a_trial_has_the_weights_of_one_worker_a_trial(job):
    common = ("tune.trials=2", "train.steps=8")
    two, one = (raytrain_jobs.tune(job, *common, f"name=on-{count}", f"run.workers={count}") for count in (2, 1))
    assert two.takeovers == one.takeovers != []
    for trial, other in zip(two.trials, one.trials, strict=True):
        assert_same_weights(trial["run"], other["run"])
        assert status(trial["run"])["starts"] == [{"step": 0, "workers": 2}, {"step": 4, "workers": 2}]
    require_all_back()


@pytest.mark.slow
@pytest.mark.long
def test_a_trial_that_diverges_is_replaced(job):
    result = raytrain_jobs.tune(
        job, "tune.space={optimizer.lr: {choice: [0.01]}}", "tune.trials=2", "optimizer.lr=1e30"
    )
    assert result.takeovers[0] == {
        "step": 4, "trial": "trial-000", "donor": "trial-001", "params": {"optimizer.lr": 0.01},
    }  # fmt: skip
    assert [(trial["state"], trial["error"], trial["step"]) for trial in result.trials] == [("finished", None, 16)] * 2
