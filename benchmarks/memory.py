"""Peak memory of each task's demo job, with ten times the steps, validations and checkpoints."""

import json
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from benchmarks.measure import Result, Setting, peak_mib, ratio
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from raytrain_jobs.tasks import TASK_NAMES

_STEPS = 50


def measure(setting: Setting) -> Iterator[Result]:
    for task in TASK_NAMES:
        demo, file = import_module(f"raytrain_jobs.tasks.{task}.demo"), setting.folder / f"{task}.json"
        demo.write_data(root := setting.folder / f"{task}-data")
        run = {"workers": 0, "storage": str(setting.folder), "checkpoint_every": 25}
        file.write_text(json.dumps({"task": task, "run": run} | demo.job(str(root))))
        command = [sys.executable, "-m", "raytrain_jobs", "train", str(file), "train.validate_every=25"]
        command += ["model.growth=[[25, 48]]"] if task == "rendering" else []  # within the short run too
        long, short = (
            peak_mib([*command, f"name={task}-{steps}", f"train.steps={steps}"])[0] for steps in (10 * _STEPS, _STEPS)
        )
        yield ratio(f"{task}, peak memory after ten times the steps", [long], [short], "MiB", most=1.1)
        if setting.device.type == "cuda":
            long, short = (_gpu_mib(setting.folder / f"{task}-{steps}") for steps in (10 * _STEPS, _STEPS))
            yield ratio(f"{task}, the same on the GPU", [long], [short], "MiB", most=1.1)


def _gpu_mib(run: Path) -> float:
    return max(row["value"] for row in read_history(RunFolder.at(run)) if row["name"] == "peak_memory_bytes") / 2**20
