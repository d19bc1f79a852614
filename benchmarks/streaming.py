"""Training from a slow bucket on data that is ten times the cache's limit, and the start on a million samples."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.measure import COMMAND, RATE, Result, Setting, interleave, peak_mib, ratio, summary
from benchmarks.slow_store import NOT_MEASURED, has_minio, slow_store
from raytrain_jobs.data.cache import pause_in_writing
from raytrain_jobs.runtime.process import environment
from tests.buckets import S3Bucket
from tests.shards import encoded, numbered, write_shard
from tests.support import checkpoints, history, wait_for, weights, write

_CACHE_MB, _STEPS, _BATCH, _ROWS_A_SHARD = 48, 80, 8, 2500
_NAMES = count()


def measure(setting: Setting) -> Iterator[Result]:
    if not has_minio():
        yield Result("Streaming from a bucket", None, None, None, detail=NOT_MEASURED)
        return
    with slow_store(setting.folder / "streaming") as store:
        for kind in ("files", "tar", "parquet"):
            yield from _larger_than_the_cache(setting, store, kind)
        for kind in ("parquet", "tar"):
            yield from _a_million(setting, store, kind)


def _command(setting: Setting, root: object, *keys: str) -> tuple[list[str], Path]:
    """And its run folder. One thread trains, since the store and its proxy need the other core."""
    run = setting.folder / f"streamed-{next(_NAMES)}" / "run"
    job = {
        "task": "segmentation",
        "name": run.name,
        "data": {"root": str(root), "stream": True, "classes": 3, "augment": {"crop": 96}},
        "model": {"architecture": "fpn", "backbone": "resnet18", "pretrained": False},
        "train": {"steps": _STEPS, "batch_size": _BATCH, "micro_batch_size": _BATCH // 2, "validate_every": _STEPS},
        "run": {"workers": 0, "cpus": 1, "cache_mb": 0, "storage": str(run.parent), "log_every": 10},
    }
    return [*COMMAND, "train", str(write(run.parent / "job.json", json.dumps(job))), *keys], run


def _write_images(root: Path, kind: str) -> None:
    random, mask = np.random.RandomState(0), encoded(np.arange(256 * 320).reshape(256, 320) // 320 // 86)
    for shard, size in [("val/0", 2), *((f"train/{number}", 260) for number in range(8))]:
        samples = [(encoded(random.randint(256, size=(256, 320, 3))), mask) for _ in range(size)]
        if kind != "files":
            write_shard(root / f"{shard}.{kind}", samples, rows_a_group=16)
        for number, sample in enumerate(samples if kind == "files" else ()):
            for folder, content in zip(("images", "masks"), sample, strict=True):
                write(root / f"{folder}/{shard}-{number}.png", content)


def _larger_than_the_cache(setting: Setting, store: SimpleNamespace, kind: str) -> Iterator[Result]:
    _write_images(local := setting.folder / kind, kind)
    times = sum(path.stat().st_size for path in local.rglob("*.*")) / (_CACHE_MB * 2**20)
    remote, cache, sizes, runs = store.slowed(S3Bucket(store).upload(local)), setting.folder / "cache", [], []
    keys = ["train.exact=true", *["train.shuffle_blocks=2"] * (kind != "files")]
    limit = f"run.disk_cache_mb={_CACHE_MB}"

    def watch(command: list[str]) -> None:
        with subprocess.Popen(command, stdout=2) as process:
            while process.poll() is None:
                with pause_in_writing():
                    sizes.append(sum(path.stat().st_blocks * 512 for path in cache.glob("d*/*/*")))
                time.sleep(0.5)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)

    def rate(root: object) -> float:
        shutil.rmtree(cache, ignore_errors=True)
        command, run = _command(setting, root, *keys, limit)
        watch(command)
        runs.append(run)
        seconds = [1 / one for _, one in history(run, "train", "samples_per_second")]
        return len(seconds) / sum(seconds)

    with environment({"RAYTRAIN_JOBS_CACHE": str(cache)}):
        rates = interleave({"local": partial(rate, local), "bucket": partial(rate, remote)}, setting.repeats)
        command, run = _command(setting, remote, *keys, limit, f"run.checkpoint_every={_STEPS * 3 // 4}")
        with subprocess.Popen(command, stdout=2) as process:
            wait_for(lambda: checkpoints(run), 300)
            time.sleep(1)
            process.kill()
        watch([*command, "run.workers=2"])
    name = f"{kind}: {times:.1f} times the cache's limit, from a bucket to from a disk"
    yield ratio(name, rates["bucket"], rates["local"], RATE, least=0.9)
    yield summary(f"{kind}: the cache's peak, to its limit", [max(sizes) / (_CACHE_MB * 2**20)], most=1)
    expected = weights(runs[0])
    differing = sum(not tensor.equal(expected[key]) for one in (*runs, run) for key, tensor in weights(one).items())
    yield summary(f"{kind}: tensors that differ, also after a kill and on two workers", [differing], most=0)
    shutil.rmtree(local)


def _a_million(setting: Setting, store: SimpleNamespace, kind: str) -> Iterator[Result]:
    """The whole command of one step. It runs in one process, whose memory is thus more than a driver's."""
    bucket, peaks = S3Bucket(store), []
    shard = write_shard(setting.folder / f"one.{kind}", numbered(0, _ROWS_A_SHARD), rows_a_group=100).read_bytes()
    for samples in (10_000, 1_000_000):
        bucket.put(f"{samples}/val/0.{kind}", write_shard(setting.folder / f"val.{kind}", numbered(0, 2)).read_bytes())
        for number in range(samples // _ROWS_A_SHARD):
            bucket.put(f"{samples}/train/{number:04d}.{kind}", shard)
    os.sync()

    def seconds(samples: int) -> list[float]:
        """With nothing known, and on another node once the index is stored."""
        command, run = _command(setting, store.slowed(bucket.at(samples)), "train.steps=1", "train.shuffle_blocks=16")
        found = []
        for name in ("first", "later"):
            with environment({"RAYTRAIN_JOBS_CACHE": str(run.parent / f"cache-{name}")}):
                started = time.perf_counter()
                peaks.append(peak_mib([*command, f"name={name}"])[0] * 2**20 / 1e9)
                found.append(time.perf_counter() - started)
        return found

    times = interleave({size: partial(seconds, size) for size in (10_000, 1_000_000)}, setting.repeats)
    for number, when in enumerate(("never read before", "with the stored index")):
        large, small = ([one[number] for one in times[size]] for size in (1_000_000, 10_000))
        yield ratio(f"{kind}: one step on 1,000,000 samples to 10,000, {when}", large, small, "s", most=2)
    yield summary(f"{kind}: GB of the driver and its worker", [max(peaks)], most=2)
