"""Checkpoints go to a bucket while training goes on."""

import json
import os
import signal
import subprocess
import threading
import time

import pytest
import torch
from safetensors.torch import load

import raytrain_jobs
from raytrain_jobs import InputError, RunError
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from tests.support import COMMAND, REPOSITORY, before_step, history, wait_for, weights, write
from tests.toy import happened, plan_faults

EVERY_FOUR = ("run.checkpoint_every=4", "train.validate_every=12", "train.exact=true", "run.log_every=1")


@pytest.fixture
def hold(s3_bucket, monkeypatch):
    """A function from a step to two events: that its checkpoint's upload has begun, and that it may go on."""
    begun, released = threading.Event(), threading.Event()

    def hold(step):
        def before_answer(method, path, size):
            if s3_bucket.name in path and f"step-{step:08d}-" in path and path.endswith("state.safetensors"):
                begun.set()
                released.wait(60)

        monkeypatch.setattr(s3_bucket.server, "before_answer", before_answer)
        return begun, released

    yield hold
    released.set()


def assert_unbroken(bucket, job):
    unbroken = raytrain_jobs.train(job, *EVERY_FOUR, "name=unbroken").run
    torch.testing.assert_close(load(bucket.read("toy/weights/last.safetensors")), weights(unbroken), rtol=0, atol=0)
    rows = read_history(RunFolder.at(bucket.uri).child("toy"))
    losses = [(row["step"], row["value"]) for row in rows if (row["split"], row["name"]) == ("train", "loss")]
    assert losses == history(unbroken, "train", "loss")
    return [start["step"] for start in json.loads(bucket.read("toy/run.json"))["starts"]]


def test_steps_go_on_during_an_upload_and_a_failure_waits_for_it(s3_bucket, toy_job, hold, capsys):
    (begun, released), remote, said = hold(4), f"run.storage={s3_bucket.uri}", []

    def fail():
        assert begun.wait(30)
        said.append(capsys.readouterr().err)
        threading.Timer(0.5, released.set).start()
        raise InputError("A fault at step 7.")

    with before_step(7, fail), pytest.raises(InputError, match="A fault at step 7"):
        raytrain_jobs.train(toy_job, remote, *EVERY_FOUR)
    assert ("Saved step 4" in said[0], "Saved step 4" in capsys.readouterr().err) == (False, True)
    assert json.loads(s3_bucket.read("toy/run.json"))["state"] == "failed"
    raytrain_jobs.train(toy_job, remote, *EVERY_FOUR)
    assert assert_unbroken(s3_bucket, toy_job) == [0, 4]


def test_an_upload_that_fails_ends_the_run_and_is_not_announced(s3_bucket, toy_job, monkeypatch, capsys):
    real = RunFolder.write

    def refusing(self, name, content):
        if name.endswith("state.safetensors"):
            raise ConnectionError("the store is gone")
        real(self, name, content)

    monkeypatch.setattr(RunFolder, "write", refusing)
    with pytest.raises(RunError, match="the store is gone"):
        raytrain_jobs.train(toy_job, f"run.storage={s3_bucket.uri}", *EVERY_FOUR)
    assert "Saved step" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("how", "announced"), [(signal.SIGKILL, [4]), (signal.SIGTERM, [4, 8, 10])])
def test_a_kill_during_an_upload_loses_nothing_announced_and_a_stop_waits(
    s3_bucket, toy_job, hold, tmp_path, how, announced
):
    (begun, released), remote = hold(8), f"run.storage={s3_bucket.uri}"
    plan_faults(toy_job, ("pause", 10, 0))
    command = [*COMMAND, "train", write(tmp_path / "job.json", toy_job), remote, *EVERY_FOUR]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}
    ) as process:
        try:
            wait_for(lambda: begun.is_set() and happened(toy_job))
            process.send_signal(how)
            time.sleep(0.5)
            (tmp_path / "go-10").touch()
            time.sleep(1)
            assert (process.poll() is None) == (how == signal.SIGTERM)
            released.set()
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert [step for step in range(13) if f"Saved step {step}." in said] == announced
    raytrain_jobs.train(toy_job, remote, *EVERY_FOUR, take_over=True)
    assert assert_unbroken(s3_bucket, toy_job) == [0, announced[-1]]


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_ray_workers_train_during_an_upload_and_survive_a_kill_in_it(s3_bucket, toy_job, hold, tmp_path):
    begun, released = hold(8)
    plan_faults(toy_job, ("pause", 10, 0))

    def kill_in_upload():
        wait_for(lambda: begun.is_set() and happened(toy_job), 200)
        os.kill(int((tmp_path / "happened-pause-10").read_text()), signal.SIGKILL)
        released.set()

    threading.Thread(target=kill_in_upload, daemon=True).start()
    raytrain_jobs.train(
        toy_job, f"run.storage={s3_bucket.uri}", *EVERY_FOUR, "run.workers=2", "train.micro_batch_size=4"
    )
    assert assert_unbroken(s3_bucket, toy_job | {"train": {"micro_batch_size": 4}}) == [0, 4]
