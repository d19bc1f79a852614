"""Drivers in processes of their own, each with its own Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata

import psutil
import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.runtime.ray_features import PREEMPTION_NOTICES, has
from tests.support import COMMAND, assert_same_weights, clean_environment, wait_for, write
from tests.toy import happened, plan_faults


def test_the_demo_learns_on_two_workers_without_leaving_the_machine(tmp_path):
    isolate = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]
    if not (shutil.which("strace") and shutil.which("unshare")) or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs strace, iproute2 and the right to make a network namespace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    watch = ["strace", "-f", "--seccomp-bpf", "-yy", "-o", trace, "-e", "trace=connect,listen"]
    result = subprocess.run(
        [*isolate, *watch, *COMMAND, "demo", "--json"],
        cwd=tmp_path,
        env=clean_environment(HOME=str(home)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    demo = json.loads(result.stdout)
    assert demo["metrics"]["miou"] > 0.7 > 0.3 > demo["baseline"]
    assert "on 2 cpu workers" in result.stderr
    assert "TrainController" not in result.stderr
    assert "TrainController" in (tmp_path / "raytrain-demo/runs/segmentation/logs/train.log").read_text()

    calls = trace.read_text()
    contacted = set(re.findall(r'connect\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    listening = set(re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?:\d+\]>", calls))
    assert contacted
    assert listening
    assert contacted | listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not list(home.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "continues_from"), [(signal.SIGKILL, 6), pytest.param(signal.SIGTERM, 8, marks=pytest.mark.long)]
)
def test_a_signalled_driver_leaves_nothing_running_and_its_run_continues(
    toy_job, tmp_path, capsys, number, continues_from
):
    toy_job["train"] = {"exact": True}
    unbroken = raytrain_jobs.train(toy_job, "name=unbroken").run
    plan_faults(toy_job, ("pause", 8, 0))
    (tmp_path / "job.yaml").write_text(dump_yaml(toy_job))
    command = [*COMMAND, "train", tmp_path / "job.yaml", "run.workers=1", "run.checkpoint_every=3"]
    said = tmp_path / "said"
    with (
        said.open("w") as errors,
        subprocess.Popen(command, env=clean_environment(), stderr=errors, process_group=0) as driver,
    ):
        try:
            wait_for(lambda: "Saved step 6." in said.read_text() and happened(toy_job))
            with pytest.raises(InputError, match="being trained by another process"):
                raytrain_jobs.train(toy_job)
            started = psutil.Process(driver.pid).children(recursive=True)
            os.killpg(driver.pid, number)
            if number == signal.SIGTERM:
                time.sleep(2)
                (tmp_path / "go-8").touch()
            assert driver.wait(60) == (130 if number == signal.SIGTERM else -number), said.read_text()
        finally:
            driver.kill()
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in started), 90)
    capsys.readouterr()
    assert_same_weights(raytrain_jobs.train(toy_job).run, unbroken)
    assert f"Continuing from step {continues_from} " in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not has(PREEMPTION_NOTICES, metadata.version("ray")), reason="needs a Ray with preemption notices")
@pytest.mark.long
def test_a_preempted_node_causes_a_save_and_the_run_goes_on_without_it(toy_job, tmp_path):
    toy_job["train"] = {"exact": True}
    unbroken = raytrain_jobs.train(toy_job, "name=unbroken").run
    plan_faults(toy_job, ("pause", 5, 0), ("pause", 8, 0))
    driver = [sys.executable, "-m", "tests.runtime.two_nodes", json.dumps(toy_job)]
    result = subprocess.run(driver, env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "node-removed" in happened(toy_job)
    story = r"(?s)on 2 cpu workers.*about to be taken away.*Saved step 5\..*from step 5 of 12 steps on 1 cpu worker"
    assert re.search(story, result.stderr), result.stderr
    assert_same_weights(tmp_path / "runs" / "toy", unbroken)


MISBEHAVING_TESTS = """
import pytest
import ray
import ray.train
from ray.train.torch import TorchTrainer

from tests.runtime import leaks

pytestmark = pytest.mark.usefixtures("ray_cluster")
leaks.PATIENCE_SECONDS = 2


def test_leaks():
    ray.get(ray.util.placement_group([{"CPU": 3}]).ready())


@pytest.mark.timeout(10, func_only=True)
def test_hangs(tmp_path):
    more_than_there_is = ray.train.ScalingConfig(num_workers=4)
    storage = ray.train.RunConfig(storage_path=str(tmp_path))
    TorchTrainer(lambda: None, scaling_config=more_than_there_is, run_config=storage).fit()


def test_gets_the_whole_cluster():
    assert ray.get(ray.remote(num_cpus=3)(lambda: 7).remote(), timeout=60) == 7
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_leak_or_a_hang_fails_only_the_test_that_caused_it(tmp_path):
    tests = write(tmp_path / "test_misbehaving.py", MISBEHAVING_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-rA", tests]
    said = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True).stdout
    outcomes = set(re.findall(r"(?m)^(PASSED|FAILED|ERROR) \S+::(\w+)", said))
    assert {("ERROR", "test_leaks"), ("FAILED", "test_hangs"), ("PASSED", "test_gets_the_whole_cluster")} <= outcomes
    assert ("ERROR", "test_gets_the_whole_cluster") not in outcomes
