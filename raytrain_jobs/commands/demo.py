"""`demo`: trains generated data."""

import os
import shlex
from dataclasses import dataclass
from importlib import import_module, resources
from pathlib import Path

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.training import TrainResult, train
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import read_status
from raytrain_jobs.tasks import TASK_NAMES


@dataclass(frozen=True)
class DemoResult(TrainResult):
    job: Path
    headline: str
    """The name of the metric to look at."""
    baseline: float
    """That metric for a predictor that learns nothing."""


@command
def demo(task: str = "segmentation", *, out: str | os.PathLike[str] = "raytrain-demo") -> DemoResult:
    """Generates a small data set and a job file, and trains it on two Ray workers. Nothing is downloaded.

    Args:
        task: The task to show.
        out: The folder for the data, the job file and the run.
    """
    demos = [name for name in TASK_NAMES if (resources.files("raytrain_jobs.tasks") / name / "demo.py").is_file()]
    if task not in demos:
        raise InputError(f"task is {task!r}; use one of {', '.join(demos)}.")
    generator = import_module(f"raytrain_jobs.tasks.{task}.demo")
    folder = Path(out).expanduser().absolute()
    data, job_file = folder / f"{task}-data", folder / f"{task}.yaml"
    with explained(OSError, f"Cannot write into {folder}", "choose another --out"):
        if not data.exists():  # a second demo keeps what the user changed
            partial = folder / f".{task}-data.partial"
            generator.write_data(partial)
            partial.rename(data)
        if not job_file.exists():
            job = {"task": task, **generator.job(str(data))}
            job["run"] = {"workers": 2, "gpu": False, "storage": str(folder / "runs")}
            job_file.write_text(f"# raytrain-jobs train {shlex.quote(job_file.name)}\n{dump_yaml(job)}", "utf-8")
    result = train(job_file)
    headline = str(read_status(RunFolder.at(result.run)).headline)
    baseline = generator.baseline(data, result.metrics)
    return DemoResult(**vars(result), job=job_file, headline=headline, baseline=baseline)
