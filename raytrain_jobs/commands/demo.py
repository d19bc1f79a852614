import os
import shlex
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.train import TrainResult, train
from raytrain_jobs.config.yaml import dump_yaml
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks import task_package, task_type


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
    package = task_package(task)
    generator = import_module(f"{package.__name__}.demo")
    folder = Path(out).expanduser().absolute()
    data, job_file = folder / f"{task}-data", folder / f"{task}.yaml"
    try:
        if not data.exists():  # a second demo keeps what the user changed
            partial = folder / f".{task}-data.partial"
            generator.write_data(partial)
            partial.rename(data)
        if not job_file.exists():
            job = {"task": task, **generator.job(str(data))}
            job["run"] = {"workers": 2, "gpu": False, "storage": str(folder / "runs")}
            job_file.write_text(f"# raytrain-jobs train {shlex.quote(job_file.name)}\n{dump_yaml(job)}", "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write into {folder} ({error.strerror}); choose another --out.") from error
    result = train(job_file)
    return DemoResult(
        **vars(result),
        job=job_file,
        headline=task_type(task).headline.name,
        baseline=generator.baseline(data, result.metrics),
    )
