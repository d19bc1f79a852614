"""The disk cache's limit, and fetching ahead."""

import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import raytrain_jobs
from raytrain_jobs.data import cache, paths
from raytrain_jobs.data.cache import Piece
from raytrain_jobs.engine.prefetch import prefetching
from raytrain_jobs.engine.task import Samples
from tests.support import assert_same_weights, save_image, train_until, wait_for

SIZE = 100 * 2**10


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_JOBS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def held(folder):
    """With no writer at work, as `du` would see it."""
    with cache.pause_in_writing():
        return sum(path.stat().st_blocks * 512 for path in folder.glob("d*/*/*"))


def piece(number, reads, limit_mb=1, size=SIZE):
    return Piece("data", (number,), size, lambda: reads.append(number) or bytes([number]) * size, limit_mb)


def test_the_least_recently_used_go_first(folder):
    reads = []
    for number in range(30):
        assert piece(number, reads).content() == bytes([number]) * SIZE
        time.sleep(0.005)  # the file system's clock is coarse
        piece(0, reads).content()
        assert held(folder) <= 2**20
    piece(29, reads).content()
    piece(1, reads).content()
    assert reads == [*range(30), 1]
    assert held(folder) > 2**19


def test_what_is_larger_than_the_limit_is_read_all_the_same_and_evicts_nothing(folder):
    piece(1, reads := []).content()
    assert piece(2, reads, size=2**20 + 1).content() == b"\2" * (2**20 + 1)
    assert (piece(2, reads, size=2**20 + 1).file(), held(folder), reads) == (None, SIZE, [1, 2])


def test_files_of_an_earlier_release_and_deleted_files_are_accounted_for(folder):
    for number in range(20):
        (old := folder / "data" / "ab" / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        old.write_bytes(bytes(SIZE))
    piece(1, []).content()
    assert held(folder) <= 2**20
    for path in folder.glob("data/*/*"):
        path.unlink()
    reads = []
    for number in [*range(9), *range(9)]:
        piece(number, reads).content()
    assert reads == list(range(9))


def test_several_processes_keep_to_one_limit(folder):
    def read(seed):
        for number in np.random.RandomState(seed).randint(40, size=300).tolist():
            assert piece(number, []).content() == bytes([number]) * SIZE

    readers = [multiprocessing.get_context("fork").Process(target=read, args=(seed,)) for seed in range(3)]
    for reader in readers:
        reader.start()
    while any(reader.is_alive() for reader in readers):
        assert held(folder) <= 2**20
    assert [reader.exitcode for reader in readers] == [0] * 3


def test_it_fetches_as_far_ahead_as_the_cache_can_keep_and_leaves_no_process(s3_bucket):
    for number in range(30):
        s3_bucket.put(f"data/{number}.bin", bytes(SIZE))
    root = paths.data_path(s3_bucket.at("data"), paths.Access(cache_mb=1))
    samples = Samples(range(30), None, files=lambda index: [root / f"{index}.bin"])
    before = set(psutil.Process().children())
    with prefetching(samples, ([index] for index in range(30)), local_workers=1) as count_batch:
        for index in range(30):
            ahead = min(30, index + 4)  # 40% of the limit
            wait_for(lambda: s3_bucket.downloads(".bin") >= ahead, 20)  # noqa: B023
            time.sleep(0.2 * (index == 0))
            assert (len((root / f"{index}.bin").read_bytes()), s3_bucket.downloads(".bin")) == (SIZE, ahead)
            count_batch()
    assert set(psutil.Process().children()) == before


def test_data_larger_than_the_cache_trains_to_the_bits_of_a_local_run(
    s3_bucket, tiny_job, tmp_path, folder, monkeypatch
):
    random = np.random.RandomState(0)
    for number in range(100):
        save_image(tmp_path / f"data/images/{number}.png", random.randint(0, 256, (128, 128, 3), np.uint8))
        save_image(tmp_path / f"data/masks/{number}.png", np.arange(128 * 128, dtype=np.uint8).reshape(128, 128) // 128)
    job, overrides = tiny_job("segmentation"), ("run.disk_cache_mb=1", "run.cache_mb=0", "train.steps=14")
    job["data"] |= {"root": str(tmp_path / "data"), "keep_together": []}
    local = raytrain_jobs.train(job, *overrides, "name=local").run
    overrides += (f"data.root={s3_bucket.upload(tmp_path / 'data')}", "data.stream=true", "data.classes=2")
    download, log = paths._Store.download, tmp_path / "downloads"

    def noted(store, key):
        with log.open("a") as file:
            print(os.getpid(), held(folder), file=file)
        return download(store, key)

    monkeypatch.setattr(paths._Store, "download", noted)
    train_until(6, job, *overrides)
    log.unlink()
    assert_same_weights(raytrain_jobs.train(job, *overrides).run, local)
    pids, sizes = np.loadtxt(log, int).T
    assert 2**19 < sizes.max() <= 2**20
    assert (pids != os.getpid()).sum() > 50  # by the process that fetches ahead
    assert not list(Path(folder).rglob("*.partial"))
