"""Whole commands that are nearly all start-up, beside release 0.1.1."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from benchmarks.jobs import segmentation_job
from benchmarks.measure import COMMAND, REPOSITORY, Result, Setting, interleave, ratio, release, summary
from benchmarks.on_ray import LIGHTNING


def measure(setting: Setting) -> Iterator[Result]:
    old, names = release("c9aefbf", setting.folder), count()
    subprocess.run(
        [sys.executable, "-m", "compileall", "-q", old, REPOSITORY / "raytrain_jobs"], check=True
    )  # as pip does
    job = segmentation_job(setting, {"steps": 4, "micro_batch_size": 4})
    (for_lightning := setting.folder / "lightning.json").write_text(json.dumps(job))
    (file := setting.folder / "four-steps.json").write_text(json.dumps(job | {"task": "segmentation"}))

    def seconds(code: Path, command: list, status: int = 0) -> float:
        started = time.perf_counter()
        if (found := subprocess.run(command, cwd=code, stdout=2, check=False).returncode) != status:
            raise subprocess.CalledProcessError(found, command)
        return time.perf_counter() - started

    def train(code: Path, key: str, status: int) -> float:
        return seconds(code, [*COMMAND, "train", file, f"name=start-{next(names)}", key], status)

    for name, key, status, repeats, target in [
        ("The answer to a mistyped key", "train.stpes=3", 2, 3 * setting.repeats, 0.2),
        ("Four steps on two local Ray workers", "run.workers=2", 0, setting.repeats, 0.65),
    ]:
        times = interleave({code: partial(train, code, key, status) for code in (REPOSITORY, old)}, repeats)
        yield ratio(f"{name}, to 0.1.1's", times[REPOSITORY], times[old], "s", most=target)
    if find_spec("lightning"):
        took = seconds(REPOSITORY, [sys.executable, "-c", LIGHTNING, for_lightning])
        yield summary("Lightning's seconds for those steps, in one process", [took])
