"""Searches on real Ray Tune."""

import errno
import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest
import ray
from torch.optim.optimizer import register_optimizer_step_pre_hook

import raytrain_jobs
from raytrain_jobs import InputError, RunError, RunStopped
from raytrain_jobs.config.text_files import dump_yaml
from tests.runtime.leaks import require_all_back
from tests.support import COMMAND, checkpoints, history, status, wait_for
from tests.toy import ToyTask, happened

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Watched(ToyTask):
    """Notes the rate that its optimiser really has, and each start. It waits where a file tells it to."""

    def build_model(self, first_start):
        self.folder = Path(self.job.data.root)
        with (self.folder / "starts").open("a") as file:
            file.write(f"{self.job.name}\n")
        return super().build_model(first_start)

    def adapt(self, model, step):
        def note(optimizer, *unused):
            (self.folder / f"rate-{self.job.name}").write_text(str(optimizer.param_groups[0]["lr"]))
            hook.remove()

        if step == 0:
            hook = register_optimizer_step_pre_hook(note)
        if (full := self.folder / f"full-{self.job.name}-{step}").exists():
            full.unlink()
            raise OSError(errno.ENOSPC, "No space left on device")
        if (hold := self.folder / f"hold-{self.job.name}-{step}").exists():
            (self.folder / "happened-hold").touch()
            wait_for(lambda: not hold.exists())


@pytest.fixture
def job(toy_job):
    train = {"steps": 36, "validate_every": 4}
    return toy_job | {
        "task": "tests.runtime.test_search:Watched",
        "optimizer": {"name": "sgd", "lr": 0.001},
        "train": train,
    }


def test_asha_stops_bad_trials_and_the_best_job_gives_its_score_again(job, tmp_path):
    job["tune"] = {"concurrency": 1, "space": {"optimizer.lr": {"grid": [0.03, 1e-6, 1e30]}}}
    result = raytrain_jobs.tune(job)
    assert [(t["params"]["optimizer.lr"], t["state"]) for t in result.trials] == [
        (0.001, "finished"), (0.03, "finished"), (1e-6, "stopped"), (1e30, "failed"),
    ]  # fmt: skip
    written, good, slow, diverged = result.trials
    assert (status(slow["run"])["state"], status(slow["run"])["step"], slow["step"]) == ("stopped", 4, 4)
    assert "diverged" in diverged["error"]
    assert result.best == good
    assert good["score"] == min(value for _, value in history(good["run"], "val", "mse")) < written["score"] / 2
    require_all_back()

    assert raytrain_jobs.eval(result.run).metrics["mse"] == good["score"]
    assert raytrain_jobs.eval(slow["run"]).step == 4
    assert raytrain_jobs.train(result.best_job).best_metrics["mse"] == good["score"]
    table = pq.read_table(result.run / "trials.parquet").to_pydict()
    assert (table["optimizer.lr"], table["score"][1]) == ([0.001, 0.03, 1e-6, 1e30], good["score"])
    assert "optimizer.lr" in ElementTree.parse(result.run / "plot.svg").getroot().itertext()
    assert "trial-002" in (result.run / "report.html").read_text()

    with pytest.raises(
        InputError, match=r"(?s)tune.space.optimizer.lr.grid was \[0.03, 1e-06, 1e\+30\] and is now \[0.5\].*--fresh"
    ):
        raytrain_jobs.tune(job, "tune.space.optimizer.lr={grid: [0.5]}")


@pytest.mark.slow
@pytest.mark.long
def test_optuna_draws_the_rates_that_the_optimiser_has(job, tmp_path):
    space = {
        "optimizer.lr": {"log_uniform": [0.001, 0.05]},
        "model.dropout": {"choice": [0.0, 0.1]},
        "seed": {"integer": [1, 3]},
    }
    job["tune"] = {"search": "optuna", "scheduler": "median", "trials": 8, "concurrency": 2, "space": space}
    trials = raytrain_jobs.tune(job).trials
    rates = [float((tmp_path / f"rate-{trial['name']}").read_text()) for trial in trials]
    assert rates == [trial["params"]["optimizer.lr"] for trial in trials]
    assert len(set(rates)) == 8
    assert {trial["state"] for trial in trials} <= {"finished", "stopped"}


@pytest.mark.slow
@pytest.mark.long
def test_trials_of_two_workers_run_and_a_stopped_one_frees_them(job, tmp_path):
    job["tune"] = {"space": {"optimizer.lr": {"grid": [1e-7]}}}
    (tmp_path / "hold-trial-001-20").touch()  # it cannot end by itself
    result = raytrain_jobs.tune(job, "run.workers=2", "optimizer.lr=0.03")
    assert [trial["state"] for trial in result.trials] == ["finished", "stopped"]
    assert status(result.best["run"])["starts"] == [{"step": 0, "workers": 2}]
    require_all_back()


def test_a_search_that_is_killed_continues_without_repeating_a_trial(job, tmp_path):
    job["tune"] = {"concurrency": 1, "scheduler": None, "space": {"optimizer.lr": {"grid": [0.01, 0.03]}}}
    job["run"]["checkpoint_every"] = 8
    (tmp_path / "job.yaml").write_text(dump_yaml(job))
    (tmp_path / "hold-trial-002-10").touch()
    (tmp_path / "full-trial-001-9").touch()  # a fault that passes
    address = ray.get_runtime_context().gcs_address
    with subprocess.Popen([*COMMAND, "tune", tmp_path / "job.yaml", f"run.address={address}"]) as driver:
        try:
            wait_for(lambda: happened(job), 200)
            assert [row["state"] for row in raytrain_jobs.runs(tmp_path / "runs").runs] == ["running"]
        finally:
            driver.kill()
    require_all_back()
    assert [row["state"] for row in raytrain_jobs.runs(tmp_path / "runs").runs] == ["interrupted"]
    (tmp_path / "hold-trial-002-10").unlink()
    trials = raytrain_jobs.tune(tmp_path / "job.yaml").trials
    assert (tmp_path / "starts").read_text().split() == ["trial-000", *["trial-001", "trial-002"] * 2]
    assert [[start["step"] for start in status(trial["run"])["starts"]] for trial in trials] == [[0], [0, 8], [0, 8]]
    recorded = json.loads((tmp_path / "runs/toy/search.json").read_text())["trials"][1]["curve"]
    assert [step for step, _ in recorded] == list(range(4, 37, 4))


@pytest.mark.slow
def test_a_search_queues_on_a_busy_cluster_and_its_trials_save_when_it_is_stopped(job, tmp_path, capsys):
    job["tune"] = {"concurrency": 1, "space": {"optimizer.lr": {"grid": [0.01]}}}
    others = ray.remote(num_cpus=3)(type("Others", (), {"start": lambda self: None})).remote()
    try:
        ray.get(others.start.remote())
        with pytest.raises(RunError, match=r"Within run.timeout \(6s\), the cluster has not given a worker with 1 CPU"):
            raytrain_jobs.tune(job, "run.timeout=6s")
        assert (
            "Waiting for the cluster to give a worker with 1 CPU. Free on all its nodes: 0 of 3"
            in capsys.readouterr().err
        )
    finally:
        ray.kill(others)

    def press_ctrl_c():
        wait_for(lambda: happened(job))
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(3)
        hold.unlink()

    (hold := tmp_path / "hold-trial-000-5").touch()
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(RunStopped):
        raytrain_jobs.tune(job, "run.queue_timeout=1s")
    assert [path.name[:13] for path in checkpoints(tmp_path / "runs/toy/trials/trial-000")] == ["step-00000006"]
    assert [trial["state"] for trial in json.loads((tmp_path / "runs/toy/search.json").read_text())["trials"]] == [
        "running"
    ]


@pytest.mark.slow
@pytest.mark.long
def test_a_trial_of_two_workers_that_gets_no_machines_has_not_failed(job, tmp_path):
    job["tune"] = {"space": {"optimizer.lr": {"grid": [0.01]}}}
    others = ray.util.placement_group([{"CPU": 2}])
    try:
        ray.get(others.ready())
        with pytest.raises(RunError, match=r"Within run.queue_timeout \(1s\), the cluster has not given 2 workers"):
            raytrain_jobs.tune(job, "run.workers=2", "run.queue_timeout=1s")
    finally:
        ray.util.remove_placement_group(others)
    assert {trial["state"] for trial in json.loads((tmp_path / "runs/toy/search.json").read_text())["trials"]} == {
        "running"
    }
    require_all_back()


@pytest.mark.slow
def test_a_search_whose_trials_all_fail_says_why(job):
    job["tune"] = {"concurrency": 1, "space": {"optimizer.lr": {"grid": [0.01]}}}
    with pytest.raises(RunError, match=r"(?s)Every trial failed.*2 of 2: 10 steps in a row were skipped"):
        raytrain_jobs.tune(job, f"data.poisoned={list(range(40))}", "train.validate_every=18")


@pytest.mark.slow
def test_predict_spreads_a_folder_over_workers_with_the_same_outputs(trained, tiny_data, tmp_path):
    def outputs(workers):
        out = tmp_path / str(workers)
        raytrain_jobs.predict(
            trained("counting"), tiny_data("counting") / "images", "run.cpus=1", out=out, workers=workers
        )
        return {path.relative_to(out): path.read_bytes() for path in out.rglob("*") if path.is_file()}

    assert len(alone := outputs(0)) == 29 + 3  # the overlays, the table, its signature and the record of progress
    assert outputs(2) == alone
