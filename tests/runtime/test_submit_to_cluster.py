"""A real head and a second node with a token, and a real S3 server."""

import json
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.text_files import dump_yaml
from tests.support import COMMAND, REPOSITORY, clean_environment, free_port, wait_for, weights, write

TOKEN = secrets.token_hex(32)
SPY = """
import os, pathlib, time
import ray, raytrain_jobs

def make(job):
    def augment(sample):
        if ray.is_initialized() and job.run.workers:
            notes = pathlib.Path(job.data.augment.options["notes"])
            (notes / f"node-{ray.get_runtime_context().get_node_id()}").write_text(raytrain_jobs.__file__)
            time.sleep(0.3 * (notes / "slow").exists())
        return sample
    return augment
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    command = [sys.executable, REPOSITORY / "cluster" / "local.py", "--port", str(port)]
    environment = clean_environment(RAY_AUTH_TOKEN=TOKEN, PYTHONPATH="")
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as script:
        try:
            ready = next(line for line in script.stdout if line.startswith("Ready"))
            yield {"jobs": f"http://127.0.0.1:{port}", "head": ready.split("=")[-1].strip()}
        finally:
            script.terminate()


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)


def test_a_job_in_a_bucket_is_stopped_submitted_again_and_evaluated(
    cluster, s3_bucket, tiny_job, tiny_data, tmp_path, capsys
):
    job = tiny_job("segmentation") | {"name": "it's $(touch pwned); a run"}
    job["data"]["augment"] = {"factory": "spy_of_nodes:make", "options": {"notes": str(tmp_path)}}
    job["train"] |= {"steps": 30, "batch_size": 4, "exact": True}
    write(tmp_path / "spy_of_nodes.py", SPY)
    file = write(tmp_path / "job.yaml", dump_yaml(job))
    unbroken = raytrain_jobs.train(file)
    remote = (
        f"data.root={s3_bucket.upload(tiny_data('segmentation'))}",
        f"run.storage={s3_bucket.uri}",
        "run.workers=2",
    )

    (tmp_path / "slow").touch()
    first = raytrain_jobs.submit(file, *remote, address=cluster["jobs"], detach=True)
    wait_for(lambda: len(list(tmp_path.glob("node-*"))) == 2, 200)
    assert all("working_dir" in note.read_text() for note in tmp_path.glob("node-*"))  # the package that was sent
    ray, *stop = shlex.split(first.commands["stop"])
    subprocess.run(
        [Path(sys.executable).with_name(ray), *stop],
        env=clean_environment(RAY_AUTH_TOKEN=TOKEN, RAY_AUTH_MODE="token"),
        check=True,
    )
    stopped = json.loads(s3_bucket.read(f"{job['name']}/run.json"))
    assert (stopped["state"], 0 < stopped["step"] < 30) == ("stopped", True)

    (tmp_path / "slow").unlink()
    capsys.readouterr()
    second = raytrain_jobs.submit(file, *remote, address=cluster["jobs"])
    said = capsys.readouterr().err
    assert (second.status, said.count(f"Continuing from step {stopped['step']} of 30 steps on 2 cpu workers")) == (
        "SUCCEEDED",
        1,
    )
    assert "Finished at step 30" in said
    torch.testing.assert_close(
        load(s3_bucket.read(f"{job['name']}/weights/last.safetensors")), weights(unbroken.run), rtol=0, atol=0
    )
    assert raytrain_jobs.eval(second.run).metrics == pytest.approx(unbroken.metrics)
    assert TOKEN not in said
    assert not any(
        TOKEN.encode() in s3_bucket.read(key.removeprefix("my runs/"))
        for key in s3_bucket.objects()
        if key.endswith((".log", ".yaml", ".json"))
    )


@pytest.mark.slow
def test_a_search_of_a_users_own_task_is_submitted_to_a_bucket(cluster, s3_bucket, tiny_data):
    small = ("model={backbone: test_resnet, pretrained: false}", "data.size=32", "train={steps: 4, batch_size: 8}")
    remote = (f"data.root={s3_bucket.upload(tiny_data('custom'))}", f"run.storage={s3_bucket.uri}")
    result = raytrain_jobs.submit(
        REPOSITORY / "jobs/custom/classify.yaml",
        *small,
        *remote,
        "tune.trials=2",
        "tune.concurrency=1",
        address=cluster["jobs"],
        tune=True,
    )
    assert [trial["state"] for trial in json.loads(s3_bucket.read("classify/search.json"))["trials"]] in (
        ["finished"] * 2,
        ["finished", "stopped"],
    )
    assert b"classify-best" in s3_bucket.read("classify/best.yaml")
    assert raytrain_jobs.eval(result.run).samples == 8


@pytest.mark.slow
def test_a_job_that_fails_on_the_cluster_ends_with_its_status(cluster, toy_job):
    with pytest.raises(InputError, match=r"failed on the cluster: data\.root is /no/such/data, which is not a folder"):
        raytrain_jobs.submit(toy_job, "data.root=/no/such/data", address=cluster["jobs"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_folder_that_another_node_lacks_is_refused_before_training(cluster, toy_job, tmp_path):
    # This path means another folder in each process, as a local one does on each machine.
    job = write(tmp_path / "job.yaml", dump_yaml(toy_job))
    command = [
        *COMMAND,
        "train",
        job,
        "run.workers=2",
        f"run.address={cluster['head']}",
        "run.storage=/proc/self/cwd/runs",
    ]
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=clean_environment(RAY_AUTH_TOKEN=TOKEN, RAY_AUTH_MODE="token"),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2, result.stderr
    assert "does not share with the driver; use a bucket" in result.stderr
    assert "TrainController" not in (tmp_path / "runs/toy/logs/train.log").read_text()


@pytest.mark.parametrize(("token", "sentence"), [(None, "needs a token"), ("wrong", "refuses your token")])
def test_a_missing_or_wrong_token_is_named(cluster, toy_job, monkeypatch, tmp_path, token, sentence):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token or "")
    with pytest.raises(InputError, match=f"{sentence}; set RAY_AUTH_TOKEN"):
        raytrain_jobs.submit(toy_job, address=cluster["jobs"])


def test_another_version_of_ray_is_named(cluster, toy_job, monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.99.0")
    with pytest.raises(InputError, match=r"runs Ray 2\.61\.\d+, and this package needs 2\.99\.0"):
        raytrain_jobs.submit(toy_job, address=cluster["jobs"])
