"""Run folders and data on a disk (`store`), and in buckets of an S3 and a GCS server on loopback."""

import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrain_jobs
from raytrain_jobs import InputError, RunError
from raytrain_jobs.data import cache
from raytrain_jobs.data.paths import data_path
from raytrain_jobs.runtime.ray_probe import problem_here
from raytrain_jobs.storage import buckets, lock
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import History
from tests.support import assert_same_weights, before_step, train_until, weights, write


def test_a_run_resumes_evaluates_and_is_set_aside_whole(store, toy_job):
    unbroken, remote = raytrain_jobs.train(toy_job), f"run.storage={store.uri}"
    train_until(5, toy_job, remote, "run.checkpoint_every=2")
    result = raytrain_jobs.train(toy_job, remote)
    torch.testing.assert_close(load(store.read("toy/weights/last.safetensors")), weights(unbroken.run), rtol=0, atol=0)
    assert [start["step"] for start in json.loads(store.read("toy/run.json"))["starts"]] == [0, 5]
    for _ in range(2):  # the second replaces the first's files
        assert raytrain_jobs.eval(result.run, weights="last").metrics == unbroken.metrics
    assert sum(key.endswith("manifest.json") for key in store.objects()) == 2
    assert not any(key.endswith(".lease") for key in store.objects())

    store.put("my runs/toy/notes/.hidden", b"a user's own")
    before = files_in(store, "my runs/toy/")
    raytrain_jobs.train(toy_job, remote, "seed=1", fresh=True)
    (aside,) = {row["name"] for row in raytrain_jobs.runs(store.uri).runs} - {"toy"}
    assert files_in(store, f"my runs/{aside}/") == before
    assert not files_in(store, "my runs/toy/notes")
    assert raytrain_jobs.eval(store.at(f"my runs/{aside}"), weights="last").metrics == unbroken.metrics


def files_in(store, prefix):
    keys = (key for key in store.objects() if key.startswith(prefix) and not key.endswith("/"))
    return {key.removeprefix(prefix): store.get(key) for key in keys}


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_move_deletes_nothing_unless_all_is_copied(bucket, toy_job, monkeypatch, is_silent):
    remote = f"run.storage={bucket.uri}"
    first = raytrain_jobs.train(toy_job, remote)
    before = files_in(bucket, "my runs/toy/")

    def unless_weights(method):
        def copy(self, source, target):
            if not source.endswith("last.safetensors"):
                method(self, source, target)
            elif not is_silent:
                raise PermissionError("refused")

        return copy

    for name in ("copy_file", "move"):
        monkeypatch.setattr(buckets._Retrying, name, unless_weights(getattr(buckets._Retrying, name)))
    with pytest.raises(RunError, match="so nothing is deleted" if is_silent else "refused"):
        raytrain_jobs.train(toy_job, remote, fresh=True)
    assert files_in(bucket, "my runs/toy/") == before
    assert raytrain_jobs.train(toy_job, remote) == first


@pytest.mark.parametrize("source", ["", "/weights/last.safetensors"])
@pytest.mark.slow
def test_fresh_refuses_to_move_the_weights_that_it_starts_from(store, toy_job, source):
    remote, start = f"run.storage={store.uri}", f"model.init_from={store.at(f'my runs/toy{source}')}"
    raytrain_jobs.train(toy_job, remote)
    before = files_in(store, "my runs/toy")
    with pytest.raises(InputError, match=r"model\.init_from is .* nothing has been moved.*another name"):
        raytrain_jobs.train(toy_job, remote, start, fresh=True)
    with pytest.raises(InputError, match="neither a file nor a run"):
        raytrain_jobs.train(toy_job, remote, f"model.init_from={store.at('my runs/misspelt')}", fresh=True)
    assert files_in(store, "my runs/toy") == before
    assert raytrain_jobs.train(toy_job, remote, start, "name=next").step == 12


def test_the_check_of_the_nodes_fetches_no_whole_shard_and_caches_nothing(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_JOBS_CACHE", str(tmp_path / "cache"))
    (run := RunFolder.at(s3_bucket.uri)).write("marker", b"")
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_worker_id=lambda: "0"))
    for name, size in (("small", 10), ("large", 2**21)):
        s3_bucket.put(f"{name}/a.tar", bytes(size))
        assert problem_here(run, "marker", s3_bucket.at(name)) is None
        monkeypatch.setattr("raytrain_jobs.data.paths._Store.download", lambda *given: pytest.fail("fetched whole"))
    assert not list(tmp_path.glob("cache/data/*/[!.]*"))


def test_the_check_of_the_nodes_passes_and_leaves_nothing(store, tiny_data):
    run = RunFolder.at(store.uri).child("toy")
    run.write(".probes/marker", b"")
    with patch("ray.util.get_node_ip_address"), patch("ray.get_runtime_context") as context:
        context().get_worker_id.return_value = "0"
        assert problem_here(run, ".probes/marker", store.upload(tiny_data("custom") / "val")) is None
    run.delete(".probes")
    assert not files_in(store, "my runs/")


def test_a_users_code_finds_the_files_of_its_data_as_on_a_disk(bucket, tmp_path):
    for name in ("a.png", "b.txt", ".c.png", "sub/d.png", "sub/deep/e.png", "sub/deep/E.PNG", "other/[f].png"):
        write(tmp_path / "data" / name, name)
    local, remote = tmp_path / "data", data_path(bucket.upload(tmp_path / "data"))
    for pattern in ("*", "*.png", "*/*.png", "sub/*", "**/*.png", "**", "sub/**/[d-e].*", "?.*", "*/", "nothing*"):
        for method in ("glob", "rglob"):
            expected, found = (
                sorted(path.relative_to(root).as_posix() for path in getattr(root.absolute(), method)(pattern))
                for root in (local, remote)
            )
            assert found == expected, (method, pattern)
    assert [path.read_text() for path in (remote / "sub").rglob("e.png")] == ["sub/deep/e.png"]


def test_tensorboard_gets_each_event_uploaded_once(bucket, tmp_path):
    def uploaded(steps):
        history, start = History(RunFolder.at(bucket.uri).child(str(steps)), 0, True), len(bucket.server.requests)
        for step in range(1, steps + 1):
            history.add(step, "train", {f"loss {number}": step for number in range(50)})
            history.flush()
        history.close()
        return sum(size for _, _, size in bucket.server.requests[start:])

    assert 0 < uploaded(30) < 11 * uploaded(3)
    for name, content in files_in(bucket, "my runs/30/logs/tensorboard/").items():
        write(tmp_path / "board" / name, content)
    events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("train/loss_7")
    assert [(event.step, event.value) for event in events] == [(step, step) for step in range(1, 31)]


def test_a_live_lease_is_refused_and_renewed(bucket, toy_job, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 2)
    with lock.locked(RunFolder.at(bucket.uri).child("toy")):
        time.sleep(3)
        with pytest.raises(InputError, match=r"held by another driver.*--take-over"):
            raytrain_jobs.train(toy_job, f"run.storage={bucket.uri}")


@pytest.mark.parametrize(("age", "take_over"), [(1, True), (59, False), (61, False)])
@pytest.mark.slow
def test_a_dead_drivers_lease_is_taken_over_or_expires(bucket, toy_job, age, take_over):
    RunFolder.at(bucket.uri).write_json(".toy.lease", {"holder": "dead", "renewed": time.time() - age})
    assert raytrain_jobs.train(toy_job, f"run.storage={bucket.uri}", take_over=take_over).step == 12


def test_a_driver_that_is_taken_over_stops_without_saving(bucket, toy_job):
    def rival():
        with lock.locked(RunFolder.at(bucket.uri).child("toy"), take_over=True):
            time.sleep(1)

    with before_step(3, rival), pytest.raises(RunError, match="Another driver has taken this run over"):
        raytrain_jobs.train(toy_job, f"run.storage={bucket.uri}")
    assert not any("step-" in key for key in bucket.objects())


def test_a_missing_bucket_and_credentials_in_the_uri_are_refused(bucket, toy_job):
    with pytest.raises(InputError, match=r"run\.storage is (s3://|gs://anonymous@)nowhere/.* cannot be written"):
        raytrain_jobs.train(toy_job, f"run.storage={bucket.uri.replace(bucket.name, 'nowhere')}")
    with pytest.raises(InputError, match=r"^run\.storage holds credentials"):
        raytrain_jobs.train(toy_job, f"run.storage={bucket.uri.replace('//', '//key:secret@')}")


@pytest.mark.slow
def test_a_store_that_is_down_for_a_while_loses_nothing(bucket, toy_job, capsys):
    def take_down():
        bucket.server.is_down, bucket.server.refused = True, 0
        threading.Timer(9, setattr, (bucket.server, "is_down", False)).start()

    unbroken = raytrain_jobs.train(toy_job).run
    with before_step(4, take_down):
        raytrain_jobs.train(toy_job, f"run.storage={bucket.uri}", "run.checkpoint_every=4")
    assert bucket.server.refused > 3
    assert "does not answer; trying again" in capsys.readouterr().err
    torch.testing.assert_close(load(bucket.read("toy/weights/last.safetensors")), weights(unbroken), rtol=0, atol=0)


@pytest.mark.slow
def test_an_upload_that_fails_is_an_error(bucket, monkeypatch):
    folder = RunFolder.at(bucket.uri).with_retries(0)
    monkeypatch.setattr(bucket.server, "is_down", True)
    with pytest.raises(ConnectionError, match=r"503|UNAVAILABLE"):
        folder.write("file", b"content")


@pytest.mark.parametrize("name", ["segmentation", "counting", "rendering", "body", "custom"])
def test_data_in_a_bucket_trains_to_the_same_weights_and_is_fetched_once(bucket, tiny_job, tiny_data, name):
    short, remote = "train.steps=2", f"data.root={bucket.upload(tiny_data(name))}"
    local = raytrain_jobs.train(tiny_job(name), short, "name=local").run
    assert_same_weights(raytrain_jobs.train(tiny_job(name), short, remote).run, local)
    fetched = bucket.downloads(".png")
    assert 0 < fetched <= len(list(tiny_data(name).rglob("*.png")))
    raytrain_jobs.train(tiny_job(name), short, remote, "name=again", "run.loader_processes=1")
    assert bucket.downloads(".png") == fetched


def test_predict_report_and_runs_take_uris(bucket, tiny_job, tiny_data, tmp_path):
    run = raytrain_jobs.train(tiny_job("counting"), "train.steps=2", f"run.storage={bucket.uri}").run
    bucket.upload(tiny_data("counting"))
    (whole,) = raytrain_jobs.predict(run, tiny_data("counting") / "images", out=tmp_path / "local").files
    (remote,) = raytrain_jobs.predict(run, bucket.at("my data/images"), out=tmp_path / "remote").files
    assert remote.read_text() == whole.read_text()
    (one,) = raytrain_jobs.predict(run, bucket.at("my data/images/val-000.png"), out=tmp_path / "one").files
    assert one.read_text().split()[1] in whole.read_text()
    assert raytrain_jobs.report(run, out=tmp_path / "page.html").out.read_bytes() == bucket.read("counting/report.html")
    assert [(row["name"], row["state"], row["run"]) for row in raytrain_jobs.runs(bucket.uri).runs] == [
        ("counting", "finished", run)
    ]


def test_the_cache_follows_changes_survives_a_kill_and_is_skipped_when_the_disk_is_short(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_JOBS_CACHE", str(tmp_path / "cache"))
    write(tmp_path / "data" / "é a.txt", "first")
    uri = bucket.upload(tmp_path / "data")
    with monkeypatch.context() as short:
        short.setattr(cache, "RESERVE_BYTES", 2**60)
        assert (data_path(uri) / "é a.txt").read_text() == "first"
    assert not list((tmp_path / "cache").rglob("*.txt"))

    def die_half_way():
        Path.write_bytes = lambda path, content: (path.write_text("fi"), os.kill(os.getpid(), signal.SIGKILL))
        file.read_bytes()

    file = data_path(uri) / "é a.txt"
    (killed := multiprocessing.get_context("fork").Process(target=die_half_way)).start()
    killed.join()
    assert (killed.exitcode, len(list((tmp_path / "cache").rglob("*.partial")))) == (-signal.SIGKILL, 1)
    before = bucket.downloads(".txt")
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: file.read_text(), range(8))) == {"first"}
    assert (bucket.downloads(".txt") - before, list((tmp_path / "cache").rglob("*.partial"))) == (1, [])

    write(tmp_path / "data" / "é a.txt", "changed")
    assert (data_path(bucket.upload(tmp_path / "data")) / "é a.txt").read_text() == "changed"
    assert str(file) == f"{bucket.uri[:5]}{bucket.name}/my data/é a.txt"


def test_loader_processes_read_a_bucket_without_a_cache(bucket, tiny_job, tiny_data, monkeypatch):
    monkeypatch.setattr(cache, "RESERVE_BYTES", 2**60)
    job, remote = tiny_job("counting"), f"data.root={bucket.upload(tiny_data('counting'))}"
    local = raytrain_jobs.train(job, "train.steps=2", "name=local").run
    assert_same_weights(raytrain_jobs.train(job, "train.steps=2", remote, "run.loader_processes=2").run, local)


def test_the_file_system_that_ray_gets_empties_a_folder(bucket):
    bucket.put("my runs/old/file", b"1")
    bucket.put("my runs/kept", b"2")
    folder = RunFolder.at(bucket.uri)
    folder.filesystem.delete_dir_contents(folder.path("old"), missing_dir_ok=True)
    assert files_in(bucket, "my runs/") == {"kept": b"2"}
