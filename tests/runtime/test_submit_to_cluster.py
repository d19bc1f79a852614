"""A real head and a second node with a token, and a real S3 server."""

import json
import re
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import torch
from safetensors.torch import load

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from raytrain_jobs.config.text_files import dump_yaml
from tests.support import (
    COMMAND,
    REPOSITORY,
    clean_environment,
    free_port,
    needs_no_gpu,
    status,
    wait_for,
    weights,
    write,
)
from tests.toy import plan_faults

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
    folder, port, metrics = tmp_path_factory.mktemp("cluster"), free_port(), free_port()
    head = {"labels": {"pool": "head"}, "metrics_export_port": metrics}
    # Its GPU is only in Ray's books, like one that torch cannot use.
    other = {"labels": {"pool": "other"}, "resources": {"licence": 1}, "num_gpus": 1}
    nodes = [word for node in (head, other) for word in ("--node", json.dumps(node))]
    command = [sys.executable, REPOSITORY / "cluster" / "local.py", "--port", str(port), *nodes]
    environment = clean_environment(RAY_AUTH_TOKEN=TOKEN, PYTHONPATH="", RAY_metrics_report_interval_ms="2000")
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as script:
        try:
            ready = next(line for line in script.stdout if line.startswith("Ready"))
            addresses = {"jobs": f"http://127.0.0.1:{port}", "metrics": f"http://127.0.0.1:{metrics}/metrics"}
            yield addresses | {"head": ready.split("=")[-1].strip()}
        finally:
            script.terminate()


def get(url):
    return requests.get(url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)


def on_a_node(cluster, *arguments, cwd=None):
    environment = clean_environment(RAY_AUTH_TOKEN=TOKEN, RAY_AUTH_MODE="token")
    command = [*COMMAND, *arguments, f"run.address={cluster['head']}"]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)


@pytest.mark.slow
@pytest.mark.long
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
        "run.placement_strategy=STRICT_SPREAD",
    )

    (tmp_path / "slow").touch()
    first = raytrain_jobs.submit(file, *remote, address=cluster["jobs"], detach=True)
    wait_for(lambda: len(list(tmp_path.glob("node-*"))) == 2, 200)
    assert all("working_dir" in note.read_text() for note in tmp_path.glob("node-*"))  # the package that was sent
    program, *stop = shlex.split(first.commands["stop"])
    subprocess.run(
        [Path(sys.executable).with_name(program), *stop],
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
    fetched = raytrain_jobs.fetch(job["name"], address=cluster["jobs"], out=tmp_path / "here")
    assert fetched.weights.read_bytes() == s3_bucket.read(f"{job['name']}/weights/best.safetensors")
    assert TOKEN not in said
    assert not any(
        TOKEN.encode() in s3_bucket.read(key.removeprefix("my runs/"))
        for key in s3_bucket.objects()
        if key.endswith((".log", ".yaml", ".json"))
    )


@pytest.mark.slow
@pytest.mark.long
def test_a_search_of_a_users_own_task_is_submitted_to_a_bucket(cluster, s3_bucket, tiny_data):
    small = ("model={backbone: test_resnet, pretrained: false}", "data.size=32", "train={steps: 4, batch_size: 8}")
    remote = (f"data.root={s3_bucket.upload(tiny_data('custom'))}", f"run.storage={s3_bucket.uri}")
    result = raytrain_jobs.submit(
        REPOSITORY / "jobs/custom/classify.yaml",
        *small,
        *remote,
        "tune.trials=2",
        "tune.concurrency=1",
        "run.gpu=false",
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
    result = on_a_node(cluster, "train", job, "run.workers=2", "run.storage=/proc/self/cwd/runs", cwd=tmp_path)
    assert result.returncode == 2, result.stderr
    assert "does not share with the driver; use a bucket" in result.stderr
    assert "TrainController" not in (tmp_path / "runs/toy/logs/train.log").read_text()


@pytest.mark.parametrize(("token", "sentence"), [(None, "needs a token"), ("wrong", "refuses your token")])
@pytest.mark.slow
@pytest.mark.long
def test_a_missing_or_wrong_token_is_named(cluster, toy_job, monkeypatch, tmp_path, token, sentence):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token or "")
    with pytest.raises(InputError, match=f"{sentence}; set RAY_AUTH_TOKEN"):
        raytrain_jobs.submit(toy_job, address=cluster["jobs"])


def test_a_library_that_the_cluster_lacks_is_named_before_anything_is_sent(cluster, tiny_job, tmp_path, monkeypatch):
    write(tmp_path / "site-packages/only_on_the_laptop.py", "")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    write(tmp_path / "needs_a_library.py", "import only_on_the_laptop\ndef make(job): ...")
    job = write(
        tmp_path / "job.yaml", dump_yaml(tiny_job("segmentation") | {"model": {"factory": "needs_a_library:make"}})
    )

    def uploads():
        return [
            job for job in get(f"{cluster['jobs']}/api/jobs/").json() if "working_dir" in (job["runtime_env"] or {})
        ]

    before = len(uploads())
    with pytest.raises(InputError, match=r"(?s)sent:\n  only_on_the_laptop, which .*pip install only_on_the_laptop\n"):
        raytrain_jobs.submit(job, address=cluster["jobs"])
    assert len(uploads()) == before


def place_of(tmp_path, name):
    return json.loads((tmp_path / f"place-{name}").read_text())


@pytest.mark.slow
def test_jobs_run_on_the_node_asked_for_in_turn_and_can_be_watched_stopped_and_fetched(
    cluster, toy_job, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("RAY_ADDRESS", cluster["jobs"])
    job = toy_job | {"task": "tests.runtime.placed:Placed"}
    job["run"] |= {"workers": 1}
    (tmp_path / "slow-first").touch()
    plan_faults(job, ("kill", 2, 0))
    long = ("name=first", "train.steps=5000", "run.resources.licence=1", "run.memory_mb=64")
    first = raytrain_jobs.submit(job, *long, detach=True)
    going = wait_for(lambda: (now := raytrain_jobs.status("first")).best and now, 240)
    assert (going.state, going.total_steps, going.metric, going.run) == ("running", 5000, "mse", first.run)
    assert 5 <= going.step < 5000 * 0.2 < going.seconds_left * 2
    assert place_of(tmp_path, "first") == {"pool": "other", "holds": {"CPU": 1, "licence": 1, "memory": 64 * 2**20}}

    second = raytrain_jobs.submit(job, "name=second", "run.label_selector.pool=other", detach=True)
    queued = wait_for(lambda: (now := raytrain_jobs.status(second.submission_id)).state == "queued" and now)
    assert "a worker with 1 CPU, on nodes labelled pool=other. Free on all its nodes: 1 of 2 CPU" in queued.waiting_for

    (train_run,) = [
        run for run in get(f"{cluster['jobs']}/api/train/v2/runs/v1").json()["train_runs"] if "first" in run["name"]
    ]
    assert (train_run["status"], len(train_run["attempts"])) == ("RUNNING", 2)
    gauge = r'(?m)^ray_raytrain_jobs_(\w+){.*run="first".*} (\S+)$'
    gauges = wait_for(lambda: (now := dict(re.findall(gauge, get(cluster["metrics"]).text))).get("validation") and now)
    assert (float(gauges["restarts"]), float(gauges["total_steps"])) == (1, 5000)
    assert 5 <= float(gauges["step"]) < 5000
    assert float(gauges["samples_per_second"]) > 1
    assert 0 < float(gauges["loss"]) < 10

    capsys.readouterr()
    main(["stop", "first", "--json"])
    stopped = json.loads(capsys.readouterr().out)
    assert (stopped["state"], stopped["saved_step"]) == ("stopped", status(first.run)["step"])
    assert stopped["step"] == stopped["saved_step"] >= going.step
    main(["logs", "second", "--follow"])
    followed = capsys.readouterr().out
    assert re.search(r"(?s)Waiting for the cluster to give.*Finished at step 12", followed)
    assert (followed.split(), "raytrain-jobs-status" in followed) == (raytrain_jobs.logs("second").text.split(), False)
    assert place_of(tmp_path, "second")["pool"] == "other"
    main(["status", "second"])
    assert "second: finished, step 12 of 12" in capsys.readouterr().out

    fetched = raytrain_jobs.fetch("second", out=tmp_path / "here")
    assert fetched.weights.read_bytes() == Path(second.run, "weights/best.safetensors").read_bytes()
    assert "second" in fetched.report.read_text()
    with pytest.raises(InputError, match="no job with the name or id 'third'; it has second, first"):
        raytrain_jobs.status("third")


@pytest.mark.slow
@pytest.mark.long
def test_trials_follow_the_placement_keys(cluster, toy_job, tmp_path):
    job = toy_job | {"task": "tests.runtime.placed:Placed", "tune": {"space": {"optimizer.lr": {"grid": [0.01]}}}}
    file = write(tmp_path / "job.yaml", dump_yaml(job))
    raytrain_jobs.submit(file, "run.label_selector.pool=other", address=cluster["jobs"], tune=True)
    assert [place_of(tmp_path, f"trial-00{number}")["pool"] for number in range(2)] == ["other", "other"]
    search = raytrain_jobs.status("toy", address=cluster["jobs"])
    assert (search.state, search.trials) == ("finished", {"ended": 2, "total": 2})
    fetched = raytrain_jobs.fetch("toy", address=cluster["jobs"], out=tmp_path / "here")
    assert list(fetched.out.rglob("best.safetensors")) == [fetched.weights]
    assert raytrain_jobs.eval(fetched.out).metrics["mse"] == search.best


@pytest.mark.slow
def test_predictions_follow_the_placement_keys_and_reach_a_gpu(cluster, tmp_path, trained, tiny_data):
    predict = ("predict", trained("counting"), tiny_data("counting") / "images", "--out", tmp_path / "out")
    if not torch.cuda.is_available():  # then only a worker on the other node can tell of its GPU
        result = on_a_node(cluster, *predict, "--workers=1", "run.gpu=true", "run.gpu_share=0.5")
        assert "has GPUs, but its torch" in result.stderr
    result = on_a_node(cluster, *predict, "--workers=2", "run.gpu=false", "run.placement_strategy=STRICT_PACK")
    assert "all on one node, but the cluster can hold 1" in result.stderr


@pytest.mark.slow
@needs_no_gpu
@pytest.mark.long
def test_the_doctor_checks_each_node_and_the_network_between_them(cluster, toy_job, tmp_path):
    toy_job["run"] |= {"workers": 2}
    result = raytrain_jobs.doctor(toy_job, address=cluster["jobs"])
    found = {check.name: check.found for check in result.checks}
    assert (result.healthy, result.largest_micro_batch_size) == (True, 8), result.checks
    assert "between 2 workers over gloo takes" in found["all-reduce"]
    assert len({check.node for check in result.checks if check.name == "/dev/shm"}) == 2
    assert [check.status for check in result.checks if check.name == "GPUs"].count("warning") == 1  # that in the books

    environment = write(tmp_path / "env.yaml", "env_vars: {GLOO_SOCKET_IFNAME: no-such-card}")
    planted = ("run.gpu=false", "run.storage=/proc/self/cwd/runs")
    result = raytrain_jobs.doctor(None, *planted, address=cluster["jobs"], runtime_env=environment)
    failed = {check.name: check for check in result.checks if check.status == "failure"}
    assert set(failed) == {"storage", "all-reduce"}
    assert "does not share with the driver" in failed["storage"].found
    assert "GLOO_SOCKET_IFNAME" in failed["all-reduce"].fix
