import copy
import gc
import multiprocessing
import os
import signal
from pathlib import Path

import hypothesis
import pytest

import raytrain_jobs
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.run_setup import open_run, resolve_job
from raytrain_jobs.runtime.process import GC_THRESHOLDS
from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.tasks import build_task
from tests import buckets
from tests.engine.gloo import rank_main
from tests.support import FAKE_AWS, REPOSITORY, TINY_JOBS, write_tiny_data

gc.set_threshold(*GC_THRESHOLDS)
_QUIET = {"database": None, "suppress_health_check": list(hypothesis.HealthCheck), "print_blob": True}
hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, **_QUIET)
hypothesis.settings.register_profile("fuzz", max_examples=1000, derandomize=False, deadline=20_000, **_QUIET)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """Real data and the original trainers' outputs, which are not ours to distribute."""
    folder = Path(os.environ.get("RAYTRAIN_JOBS_SHARED", REPOSITORY.parent / "shared"))
    if not (folder / "reference").is_dir():
        pytest.skip(f"no reference data in {folder}; set RAYTRAIN_JOBS_SHARED")
    return folder


@pytest.fixture(scope="session")
def _shared_ray(_own_cache):
    from raytrain_jobs.runtime.process import environment
    from raytrain_jobs.runtime.ray_cluster import local_ray

    quick = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1", "RAY_TRAIN_ENABLE_STATE_TRACKING": "0"}
    with environment({"PYTHONPATH": str(REPOSITORY)} | quick), local_ray(cpus=3):
        yield


@pytest.fixture
def ray_cluster(_shared_ray):
    """One local Ray for all tests that train in this process. A test that leaves it short fails, and not the next."""
    from tests.runtime.leaks import require_all_back

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():  # a bare `fit` leaves its own
        signal.signal(number, handler)
    require_all_back()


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


@pytest.fixture
def train_on(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.toy", "tests.support", "raytrain_jobs.tasks.segmentation.training", "torch._dynamo"]
    )

    def train_on(count, job, *overrides, main=rank_main):
        task = build_task(read_job(job, [f"name=on-{count}", *overrides]))
        run = RunFolder.at(task.job.run.storage).child(task.job.name)
        task = resolve_job(task)
        open_run(task, run)
        store = tmp_path / f"store-{unique_stamp()}"
        ranks = [context.Process(target=main, args=(task.job.model_dump(), r, count, store)) for r in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [0] * count
        return run.location

    return train_on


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
    server = buckets.S3Server()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def gcs_server():
    server = buckets.GcsServer()
    yield server
    server.stop()


def _store(kind, request):
    if kind == "disk":
        return buckets.Disk(request.getfixturevalue("tmp_path") / "disk")
    request.getfixturevalue("monkeypatch").setattr("raytrain_jobs.storage.lock.RENEW_SECONDS", 0.2)
    return {"s3": buckets.S3Bucket, "gcs": buckets.GcsBucket}[kind](request.getfixturevalue(f"{kind}_server"))


@pytest.fixture(params=["disk", "s3", "gcs"])
def store(request):
    return _store(request.param, request)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return _store(request.param, request)


@pytest.fixture
def s3_bucket(request):
    return _store("s3", request)


@pytest.fixture
def gcs_bucket(request):
    return _store("gcs", request)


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
    """Several clusters at once would starve each other, so their tests take turns in one process, the shared last."""
    for item in items:
        if "ray_cluster" in item.fixturenames or "cluster" in item.path.name:
            item.add_marker(pytest.mark.cluster)
        item.add_marker(pytest.mark.xdist_group("ray" if item.get_closest_marker("cluster") else item.path.stem))
    items.sort(key=lambda item: (not item.get_closest_marker("cluster"), "ray_cluster" in item.fixturenames))


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    """Of all that a signal's handler may raise, only SystemExit and Ctrl-C get through a `ray.get`.

    The alarm repeats, in case the clearing up hangs as well.
    """

    def give_up(number, frame):
        raise SystemExit("The test has run past its time limit.")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, settings.timeout, 45)
    return True


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_timeout_cancel_timer(item):
    signal.setitimer(signal.ITIMER_REAL, 0)
    return True
