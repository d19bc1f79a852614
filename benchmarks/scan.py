"""The checks before training, on 100,000 samples against 10,000. It is not run by default."""

import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import Result, Setting, peak_mib, ratio

_SCAN = """
import json, resource, sys, time
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task

def scan():
    task, started = build_task({"task": "segmentation", "data": {"root": sys.argv[1]}}), time.time()
    resolve_job(task)
    return time.time() - started

build_task({"task": "segmentation", "data": {"root": sys.argv[1]}})
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([scan(), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, scan()]))
"""


def _scan(root: Path, count: int) -> list[float]:
    Image.fromarray(np.eye(32, dtype=np.uint8)).save(picture := io.BytesIO(), "PNG")
    for folder in (root / "images", root / "masks"):
        folder.mkdir(parents=True)
        for number in range(count):
            (folder / f"{number}.png").write_bytes(picture.getvalue())
    command = ["env", f"RAYTRAIN_JOBS_CACHE={root / '.cache'}", sys.executable, "-c", _SCAN, str(root)]
    return json.loads(peak_mib(command)[1])


def measure(setting: Setting) -> Iterator[Result]:
    large, small = (_scan(setting.folder / f"scan-{count}", count) for count in (100_000, 10_000))
    for name, unit, many, few in zip(
        ("time", "memory", "time when cached"), ("s", "MiB", "s"), large, small, strict=True
    ):
        yield ratio(f"scan {name}, ten times the samples", [many], [few], unit)
