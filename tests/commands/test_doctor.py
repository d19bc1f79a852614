"""Planted faults on this machine. Those of a cluster are in tests/runtime/test_submit_to_cluster.py."""

import json
import os
import shutil
import subprocess

import pytest
import torch

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from tests.support import COMMAND, clean_environment, needs_no_gpu, write
from tests.toy import plan_faults

pytestmark = needs_no_gpu


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def failures(result):
    return {check.name: f"{check.found}; {check.fix}" for check in result.checks if check.status == "failure"}


@pytest.mark.cluster
@pytest.mark.slow
def test_a_healthy_machine_without_gpus_exits_0_and_is_left_as_it_was(tmp_path):
    result = subprocess.run([*COMMAND, "doctor", "--json"], env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    found = {check["name"]: check["found"] for check in json.loads(result.stdout)["checks"]}
    assert set(found) == {"versions", "GPUs", "bf16", "/dev/shm", "open files", "disk", "storage", "all-reduce"}
    assert "between 2 workers over gloo takes" in found["all-reduce"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "cuda", "name", "sentence"),
    [
        ("echo 'NVIDIA A10G, 535.104.05, 8.6'", "13.0", "driver", "535.104.05, and torch's CUDA 13.0 needs 580"),
        ("echo 'Tesla V100-SXM2-16GB, 580.65.06, 7.0'", "13.0", "driver", "capability 7.0, and this torch needs 7.5"),
        ("echo 'NVIDIA A10G, 580.65.06, 8.6'", None, "driver", "built without CUDA"),
        ("echo 'NVML: Driver/library version mismatch'; exit 18", "13.0", "driver", "mismatch; if this machine has"),
        ("echo 'NVIDIA A10G, 535.104.05, 8.6'", "12.8", "GPUs", "has 1 NVIDIA A10G, but torch finds none"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, script, cuda, name, sentence):
    write(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\n{script}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])
    found = failures(raytrain_jobs.doctor("run.workers=0"))
    assert list(found) == [name]
    assert sentence in found[name]
    assert raytrain_jobs.doctor("run.workers=0", "run.gpu=false").healthy


def test_an_old_library_a_missing_gpu_and_an_unwritable_storage_are_named(tmp_path, monkeypatch, capsys):
    write(tmp_path / "site/timm-0.9.2.dist-info/METADATA", "Name: timm\nVersion: 0.9.2\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", "run.gpu=true", f"run.storage={write(tmp_path / 'a-file', '')}/runs"])
    said = capsys.readouterr().out
    for sentence in ("timm is 0.9.2", "pip install 'timm>=", "--gpus all", "cannot be written", "3 failures"):
        assert sentence in said


def test_a_containers_small_limits_are_named(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    (tmp_path / "small").mkdir()
    mounts = "mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o size=100m none small"
    inside = ["unshare", "--mount", "sh", "-c", f'{mounts} && ulimit -n 512 && exec "$@"', "--"]
    arguments = ["doctor", "run.storage=small/runs", "run.loader_processes=2", "--json"]
    result = subprocess.run([*inside, *COMMAND, *arguments], env=clean_environment(), capture_output=True, text=True)
    found = {one["name"]: one for one in json.loads(result.stdout)["checks"] if one["status"] == "failure"}
    assert (result.returncode, set(found)) == (1, {"/dev/shm", "open files", "disk"})
    assert found["/dev/shm"]["found"].startswith("64 MiB free")
    assert "--shm-size" in found["/dev/shm"]["fix"]
    assert "the limit is 512" in found["open files"]["found"]
    assert "run.storage" in found["disk"]["fix"]


@pytest.mark.slow
def test_a_job_takes_a_few_steps_and_says_what_fits(tiny_job, tmp_path, monkeypatch):
    job = tiny_job("segmentation")
    job["data"]["augment"]["crop"] = 192  # so that the samples take more than the weights
    whole = raytrain_jobs.doctor(job, "train.micro_batch_size=8")
    assert (whole.healthy, whole.largest_micro_batch_size) == (True, 8)
    assert whole.peak_memory_bytes > 8 * 3 * 192 * 192 * 4  # the images alone
    assert not (tmp_path / "runs").exists()
    steps = raytrain_jobs.doctor(job, "train.micro_batch_size=2").checks[-1]
    assert steps.found.endswith("which leaves work for 1 worker at most")

    monkeypatch.setattr("raytrain_jobs.engine.capacity.available_host_bytes", lambda: whole.peak_memory_bytes)
    tight = raytrain_jobs.doctor(job, "train.micro_batch_size=8")
    fix = f"train.micro_batch_size={tight.largest_micro_batch_size}"
    assert (
        f"a micro-batch of 8 does not fit; the largest that fits is {tight.largest_micro_batch_size}"
        in failures(tight)["steps"]
    )
    assert fix in failures(tight)["steps"]
    assert raytrain_jobs.doctor(job, fix).healthy


def test_bf16_on_hardware_without_it_is_warned_of(toy_job, monkeypatch):
    monkeypatch.setattr("raytrain_jobs.runtime.machine_checks.native_precision", lambda device: "fp32")
    (check,) = [check for check in raytrain_jobs.doctor(toy_job, "train.precision=bf16").checks if check.name == "bf16"]
    assert (check.status, check.fix) == ("warning", "set train.precision=auto, which is fp32 here")


def test_faults_of_the_data_and_of_the_users_code_are_failures(toy_job, tiny_job):
    assert "/no/such/data" in failures(raytrain_jobs.doctor(tiny_job("counting"), "data.root=/no/such/data"))["data"]
    plan_faults(toy_job, ("raise", 1, 0))
    assert "the toy task divided by zero (at toy.py" in failures(raytrain_jobs.doctor(toy_job))["steps"]
    with pytest.raises(InputError, match=r"train\.steps has no effect without a job file"):
        raytrain_jobs.doctor("train.steps=3")
