"""Peak memory of a run with ten times the steps, validations and checkpoints."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.measure import Result, Setting, ratio
from raytrain_jobs.tasks.segmentation import demo


def _peak_mib(setting: Setting, steps: int) -> float:
    run = {"workers": 0, "storage": str(setting.folder), "checkpoint_every": 20}
    (file := setting.folder / f"memory-{steps}.json").write_text(
        json.dumps({"task": "segmentation", "run": run} | demo.job(str(setting.folder / "shapes")))
    )
    command = [sys.executable, "-m", "raytrain_jobs", "train", file, f"train.steps={steps}", "train.validate_every=20"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(setting: Setting) -> Iterator[Result]:
    demo.write_data(setting.folder / "shapes")
    yield ratio(
        "peak memory after ten times the steps", [_peak_mib(setting, 400)], [_peak_mib(setting, 40)], "MiB", most=1.1
    )
