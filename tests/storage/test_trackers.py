"""MLflow against a real server on loopback, and W&B in its offline mode."""

import hashlib
import json
import os
import signal
import subprocess
import sys

import pytest
import requests

import raytrain_jobs
from raytrain_jobs import RunError
from tests.support import free_port, history, wait_for
from tests.toy import ToyTask, plan_faults

EVERY_STEP = ("train.precision=auto", "run.log_every=1", "run.checkpoint_every=4")


def train_with_repeated_steps(job, *overrides):
    """Steps 5 and 6 are logged, lost and taken again."""
    plan_faults(job, ("raise", 7, 0))
    with pytest.raises(RunError):
        raytrain_jobs.train(job, *EVERY_STEP, *overrides)
    plan_faults(job)
    return raytrain_jobs.train(job, *EVERY_STEP, *overrides).run


class OddNames(ToyTask):
    def summarise(self, totals):
        summary = super().summarise(totals)
        summary.metrics.update({"ap@50": 1.0, "ap#50": 2.0, "iou[road]": 3.0, "a//../b": 4.0, "x" * 300: 5.0})
        return summary


def is_up(url):
    try:
        return requests.get(f"{url}/health", timeout=5).ok
    except requests.RequestException:
        return False


@pytest.mark.slow
def test_mlflow_gets_each_step_once_and_catches_up_after_being_down(toy_job, tmp_path, monkeypatch, capsys):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    missed = raytrain_jobs.train(toy_job, *EVERY_STEP, "run.trackers=[mlflow]", "name=missed")
    assert (missed.step, "The tracker mlflow cannot be reached" in capsys.readouterr().err) == (12, True)
    assert not (missed.run / "logs/tensorboard").exists()

    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as server:
        try:
            wait_for(lambda: is_up(url), 200)
            raytrain_jobs.train(toy_job, *EVERY_STEP, "run.trackers=[mlflow]", "name=missed")
            odd = "task=tests.storage.test_trackers:OddNames"
            run = train_with_repeated_steps(toy_job, "run.trackers=[tensorboard, mlflow]", odd)
            from mlflow import MlflowClient

            client = MlflowClient(url)
            tracked = client.search_runs([client.get_experiment_by_name("raytrain-jobs").experiment_id])
            assert sorted((one.info.run_name, one.info.status) for one in tracked) == [
                ("missed", "FINISHED"),
                ("toy", "FINISHED"),
            ]
            (latest,) = (one.data.metrics for one in tracked if one.info.run_name == "toy")
            assert latest["val/iou_road_"] == 3
            assert {1, 2, 3, 4, 5} <= {value for name, value in latest.items() if name.startswith("val/")}
            for one in tracked:
                assert one.data.params["optimizer.lr"] == "0.02"
                assert one.data.params["train.precision"] in ("fp32", "bf16", "fp16")
                for split, name in (("train", "loss"), ("val", "mse")):
                    sent = client.get_metric_history(one.info.run_id, f"{split}/{name}")
                    assert sorted((metric.step, metric.value) for metric in sent) == history(run, split, name)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def offline_records(path):
    """A .wandb file is a header and records in LevelDB's log format. These are smaller than one of its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place = path.read_bytes(), 7
    while place < len(content):
        size = int.from_bytes(content[place + 4 : place + 6], "little")
        yield Record.FromString(content[place + 7 : place + 7 + size])
        place += 7 + size


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield
    wandb.teardown()  # it reads those variables once in a process


@pytest.mark.usefixtures("offline_wandb")
def test_wandb_gets_one_run_with_each_step_once(toy_job, tmp_path):
    run = train_with_repeated_steps(toy_job, "run.trackers=[wandb]")
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        | {"step": record.history.step.num}
        for file in files
        for record in offline_records(file)
        if record.HasField("history")
    ]
    assert [(row["step"], row["train/loss"]) for row in rows] == history(run, "train", "loss")


@pytest.mark.usefixtures("offline_wandb")
def test_another_destination_gets_the_whole_history_and_a_record_of_0_6_stays_valid(toy_job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "roads")

    def steps_sent():
        raytrain_jobs.train(toy_job, *EVERY_STEP, "run.trackers=[wandb]")
        records = (record for file in tmp_path.glob("wandb/offline-run-*/*.wandb") for record in offline_records(file))
        return sum(record.HasField("history") for record in records)

    once, (file,) = steps_sent(), tmp_path.rglob("trackers/wandb.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"place": hashlib.sha256(b"roads").hexdigest()[:8]}))
    assert steps_sent() == once > 0
    monkeypatch.setenv("WANDB_ENTITY", "team")
    assert steps_sent() == 2 * once
