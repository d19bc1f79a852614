"""A seed's run: its starts and faults, and what must hold at its end."""

import io
import os
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq
import ray
import safetensors.torch

from benchmarks.soak import faults
from benchmarks.soak.start import Start
from raytrain_jobs.storage.folder import RunFolder
from tests.buckets import S3Bucket, S3Server
from tests.runtime.leaks import held, live_actors
from tests.support import TINY_JOBS, write_tiny_data

_STEPS = 24
_TIMINGS = ("samples_per_second", "step_time", "data_time", "peak_memory_bytes")
_STREAMED = ("shards", "windows")
_PATIENCE_SECONDS = 180


@dataclass
class Outcome:
    seed: int
    job: str
    store: str
    workers: list[int] = field(default_factory=list)
    """Of each start."""
    faults: list[tuple[str, str]] = field(default_factory=list)
    """Each that struck, and what the driver was doing."""
    problems: list[str] = field(default_factory=list)


class Soak:
    def __init__(self, folder: Path, on_ray: bool, most_faults: int, small_disk: Path | None) -> None:
        self._folder, self._on_ray, self._most_faults, self._small_disk = folder, on_ray, most_faults, small_disk
        self._server, self._unbroken = S3Server(), cache(self._train_unbroken)

    def _job(self, name: str, storage: object, root: str | None = None) -> dict[str, Any]:
        job = TINY_JOBS[name](root or str(self._folder / "data" / name)) | {"name": "run"}
        job["train"] = {key: value for key, value in job.get("train", {}).items() if key != "epochs"}
        job["train"] |= {"steps": _STEPS, "validate_every": 3, "exact": True}
        settings = {"workers": 0, "gpu": False, "cpus": 1, "checkpoint_every": 2, "log_every": 3, "retries": 99}
        return job | {"run": settings | {"storage": str(storage)}}

    def _train_unbroken(self, name: str) -> tuple[RunFolder, float]:
        """And the seconds of a step."""
        write_tiny_data(name, self._folder / "data" / name)
        start = Start(self._job(name, storage := self._folder / "unbroken" / name), 1, self._folder / f"{name}.log")
        if start.end(600):
            raise RuntimeError(f"{name} does not train; see {self._folder / name}.log")
        rows = pq.read_table(storage / "run/metrics").to_pydict()
        times = sorted(row for row, split in zip(rows["time"], rows["split"], strict=True) if split == "val")
        spent = times[-1] - times[0]
        return RunFolder.at(storage / "run"), getattr(spent, "total_seconds", lambda: spent)() / (_STEPS - 3)

    def episode(self, seed: int) -> Outcome:
        draw, name = random.Random(seed), list(TINY_JOBS)[seed % len(TINY_JOBS)]
        unbroken, step_seconds = self._unbroken(name)
        outcome = Outcome(seed, name, "bucket" if draw.random() < (0.7 if name in _STREAMED else 0.15) else "disk")
        kinds = {f"{one.name} {whom}": faults.signal_to(whom, one) for whom in ("driver", "worker") for one in _SIGNALS}
        if outcome.store == "bucket":
            bucket = S3Bucket(self._server)
            job = self._job(
                name, bucket.uri, bucket.upload(self._folder / "data" / name) if name in _STREAMED else None
            )
            job["run"]["disk_cache_mb"] = 1
            kinds |= {f"store {how}": faults.bad_store(self._server, how == "stalls") for how in ("fails", "stalls")}
        else:
            job = self._job(name, (self._small_disk or self._folder) / f"seed-{seed}")
            kinds |= {"full disk": faults.full_disk(self._small_disk)} if self._small_disk else {}
        run, sessions = RunFolder.at(job["run"]["storage"]).child("run"), set[int]()
        before, announced = set(os.listdir(self._folder / "tmp")), 0  # noqa: PTH208
        while not outcome.problems:
            # A start has its own generator, so that it gets the same faults however the one before has gone.
            draw = random.Random(f"{seed} {len(outcome.workers)}")
            is_last = len(outcome.faults) >= self._most_faults or len(outcome.workers) > 3 * self._most_faults
            if not is_last and draw.random() < 0.12 and faults.damage_checkpoint(run, draw):
                outcome.faults.append(("damaged checkpoint", "between starts"))
                announced = 0
            start, allowed = self._start(job, {} if is_last else kinds, draw, step_seconds, outcome)
            sessions |= {process.pid for process in start.processes}
            if (code := start.end(_PATIENCE_SECONDS)) not in allowed:
                outcome.problems.append(f"start {len(outcome.workers)} ended with {code}")
            if start.times_started.value and start.first_step.value < announced:
                outcome.problems.append(f"step {announced} was announced, and lost")
            announced = max(announced, start.announced.value)
            if code == 0:
                outcome.problems += [*_differences(run, unbroken), *self._left_behind(run, sessions, before)]
                break
        if run.is_local and self._small_disk:
            shutil.move(Path(run.root).parent, self._folder)
        return outcome

    def _start(
        self, job: dict[str, Any], kinds: dict[str, faults.Fault], draw: random.Random, step: float, outcome: Outcome
    ) -> tuple[Start, set[int]]:
        """And the exit codes that its faults may lead to."""
        workers = draw.choice([1, 1, 2, 2, 3] if self._on_ray else [1, 1, 1, 2, 3])
        outcome.workers.append(workers)
        if self._on_ray:
            job = job | {"run": job["run"] | {"workers": workers, "address": ray.get_runtime_context().gcs_address}}
        at_write = draw.randint(1, 45) if kinds and not self._on_ray and draw.random() < 0.25 else None
        start = Start(job, 1 if self._on_ray else workers, self._folder / f"seed-{outcome.seed}.log", at_write)
        if at_write:
            start.driver.join(_PATIENCE_SECONDS)
            outcome.faults += [("SIGKILL driver", "changing a file")] * (start.driver.exitcode == -signal.SIGKILL)
            return start, {0, -signal.SIGKILL}
        possible = [kind for kind in kinds if self._on_ray or workers > 1 or "worker" not in kind]
        while possible and len(outcome.faults) < self._most_faults:
            kind, is_early, share = draw.choice(possible), draw.random() < 0.1, draw.random()
            if is_early and "driver" in kind:
                time.sleep(share * (8 if self._on_ray else 0.3))
            else:
                start.wait_until_started(1)
                time.sleep(share * 3 * step * workers)
                if outcome.job == "splats" and share < 0.6 and not self._on_ray:  # too brief to be met by chance
                    start.wait_until_densifying()
            moment, times_started = start.moment, start.times_started.value
            if not (start.driver.is_alive() and kinds[kind](start, draw)):
                break
            outcome.faults.append((kind, moment))
            if self._on_ray and "worker" in kind:
                start.wait_until_started(times_started + 1)
            elif "store" not in kind:
                return start, {0, *_ENDINGS[kind]}
        return start, {0}

    def _left_behind(self, run: RunFolder, sessions: set[int], before: set[str]) -> Iterator[str]:
        def temporary_files() -> list[str]:
            ours = {name for name in os.listdir(self._folder / "tmp") if not name.startswith(_OF_LIBRARIES)}  # noqa: PTH208
            return [*ours - before, *(name for name in run.file_sizes() if name.endswith(".partial"))]

        checks = {"processes": lambda: _processes_of(sessions), "temporary files": temporary_files}
        if self._on_ray:
            checks["resources"] = lambda: [one for one in held() if one]
            checks["actors"] = lambda: [one.class_name for one in live_actors() if one.class_name not in _RAYS_OWN]
        for what, check in checks.items():
            if left := _lasting(check):
                yield f"{what} are left: {left}"


_SIGNALS = (signal.SIGKILL, signal.SIGTERM)
_ENDINGS = {
    "SIGKILL driver": [-signal.SIGKILL],
    "SIGTERM driver": [130, -signal.SIGTERM, 1],  # before the command has its handler; or as KeyboardInterrupt
    "SIGKILL worker": [1],
    "SIGTERM worker": [1, 130],
    "full disk": [1, 2],
}
_OF_LIBRARIES = ("pymp-", "torchinductor_")
_RAYS_OWN = ("_AutoscalingCoordinatorActor", "TrainStateActor")


def _lasting(check: Callable[[], list]) -> list:
    deadline = time.monotonic() + 15
    while (left := check()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return left


def _processes_of(sessions: set[int]) -> list[int]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.pid)
    return found


def _history(run: RunFolder) -> list[tuple]:
    rows = (row for file in run.list("metrics") for row in pq.read_table(io.BytesIO(run.read(file))).to_pylist())
    return sorted((row["step"], row["split"], row["name"], row["value"]) for row in rows if row["name"] not in _TIMINGS)


def _differences(run: RunFolder, unbroken: RunFolder) -> Iterator[str]:
    for name in ("weights/last.safetensors", "weights/best.safetensors"):
        found, expected = (safetensors.torch.load(one.read(name)) for one in (run, unbroken))
        if found.keys() != expected.keys() or not all(map(_same_bits, found.values(), map(expected.get, found))):
            yield f"{name} differs"
    found, expected = _history(run), _history(unbroken)
    if [row[:3] for row in found] != [row[:3] for row in expected]:
        yield f"the history has other rows: {sorted({r[:3] for r in found} ^ {r[:3] for r in expected})[:5]}"
    # Metrics are sums over the workers, whose order follows their number.
    elif rows := [(a, b[3]) for a, b in zip(found, expected, strict=True) if not _is_close(a[3], b[3])]:
        yield f"the history has other values: {rows[:3]}"


def _same_bits(tensor: Any, other: Any) -> bool:
    return safetensors.torch.save({"": tensor}) == safetensors.torch.save({"": other})


def _is_close(value: float, other: float) -> bool:
    return repr(value) == repr(other) or abs(value - other) <= 1e-6 * abs(other)
