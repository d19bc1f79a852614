import copy
import gc
import os
from pathlib import Path

import pytest

import raytrain_jobs
from raytrain_jobs.runtime.garbage import THRESHOLDS
from tests.support import FAKE_AWS, REPOSITORY, TINY_JOBS, write_tiny_data

gc.set_threshold(*THRESHOLDS)


@pytest.fixture(scope="session")
def shared():
    """Real data and the original trainers' outputs, which are not ours to distribute."""
    folder = Path(os.environ.get("RAYTRAIN_JOBS_SHARED", REPOSITORY.parent / "shared"))
    if not (folder / "reference").is_dir():
        pytest.skip(f"no reference data in {folder}; set RAYTRAIN_JOBS_SHARED")
    return folder


@pytest.fixture(scope="session")
def ray_cluster(_own_cache):
    """One local Ray for all tests that train in this process."""
    from raytrain_jobs.runtime.ray_session import environment, local_ray

    with (
        environment({"PYTHONPATH": str(REPOSITORY), "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}),
        local_ray(cpus=3),
    ):
        yield


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A function from a task's name to a few generated samples, which tests must not change."""
    base = tmp_path_factory.mktemp("data")

    def folder(name):
        if not (base / name).exists():
            write_tiny_data(name, base / name)
        return base / name

    return folder


@pytest.fixture
def tiny_job(tiny_data, tmp_path):
    """A function from a task's name to a job that trains in-process in seconds."""

    def job(name):
        values = copy.deepcopy(TINY_JOBS[name](str(tiny_data(name))))
        return values | {
            "name": name,
            "run": {"workers": 0, "gpu": False, "cpus": 1, "storage": str(tmp_path / "runs")},
        }

    return job


@pytest.fixture
def toy_job(tmp_path):
    return {
        "name": "toy",
        "task": "tests.toy:ToyTask",
        "data": {"root": str(tmp_path)},
        "run": {"workers": 0, "gpu": False, "cpus": 1, "storage": str(tmp_path / "runs")},
    }


@pytest.fixture(autouse=True)
def _no_cluster_of_the_user(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (FAKE_AWS | {"RAYTRAIN_JOBS_CACHE": str(tmp_path_factory.mktemp("cache"))}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def s3_server():
    from tests.s3 import Server

    server = Server()
    yield server
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    from tests.s3 import Bucket

    monkeypatch.setattr("raytrain_jobs.storage.lock.RENEW_SECONDS", 0.2)
    return Bucket(s3_server)


@pytest.fixture(scope="session")
def trained(tiny_data, tmp_path_factory):
    """A function from a task's name to a finished run, which tests must not change."""
    storage = tmp_path_factory.mktemp("trained")

    def run(name):
        if not (storage / name).exists():
            job = TINY_JOBS[name](str(tiny_data(name))) | {"run": {"workers": 0, "gpu": False, "cpus": 1}}
            raytrain_jobs.train(job, f"name={name}", f"run.storage={storage}", "train.steps=20", "run.log_every=5")
        return storage / name

    return run


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Several clusters at once would starve each other, so `make test` runs their tests one by one."""
    for item in items:
        if "ray_cluster" in item.fixturenames or "cluster" in item.path.name:
            item.add_marker(pytest.mark.cluster)
