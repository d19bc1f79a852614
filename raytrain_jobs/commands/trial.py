"""What each trial of a search runs, in a process of its own."""

import json
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from raytrain_jobs.commands.training import train_locked
from raytrain_jobs.config.section import seconds
from raytrain_jobs.console.progress import progress_console
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.errors import InputError, QueueTimeout, RunError, RunStopped, TransientError
from raytrain_jobs.events import Event, Queued, Saved, Started, Validated
from raytrain_jobs.run_files import SEARCH_FILE
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from raytrain_jobs.storage.records import read_status
from raytrain_jobs.tasks import build_task


@dataclass
class _Pause(Callback):
    pauses_at: int | None


def run_trial(config: dict[str, Any], report: Callable[[dict[str, Any]], None], stop: threading.Event) -> None:
    """An ordinary run that tells Tune of each validation."""
    from raytrain_jobs.runtime.ray_cluster import require_usable_gpu  # checking a search needs no Ray
    from raytrain_jobs.runtime.ray_metrics import RunMetrics
    from raytrain_jobs.runtime.ray_probe import problem_here

    task, metric = build_task(json.loads(config["job"])), config["metric"]
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    curve, pause = dict[int, float](), _Pause(config["pauses_at"])
    told_at = time.monotonic()
    gauges = RunMetrics(run.title) if task.job.run.workers == 0 else None  # a TorchTrainer's driver has its own
    news: dict[str, Any] = {"state": "running", "total_steps": 0, "is_last": False, "has_machines": False}

    def recall(through: int) -> None:
        curve.clear()
        rows = (row for row in read_history(run) if (row["split"], row["name"]) == ("val", metric))
        curve.update({row["step"]: row["value"] for row in rows if row["step"] <= through})

    def tell(is_heartbeat: bool = False, queued: str = "", timed_out: str = "", **changes: Any) -> None:
        nonlocal told_at
        news.update(changes)
        once = {"is_heartbeat": is_heartbeat, "queued": queued, "timed_out": timed_out}
        report(news | once | {"curve": json.dumps(list(curve.items()))})
        told_at = time.monotonic()

    def watch(event: Event) -> None:
        if time.monotonic() - told_at > seconds(task.job.run.timeout) / 10:
            tell(is_heartbeat=True)
        if gauges:
            gauges.observe(event)
        if isinstance(event, Queued):
            tell(is_heartbeat=True, queued=event.text, has_machines=False)
        elif isinstance(event, Started):
            recall(event.step)
            tell(total_steps=event.total_steps, has_machines=True)
        elif isinstance(event, Validated):
            if metric not in (metrics := event.metrics):
                problem = f"tune.metric is {metric!r}, which this job does not report"
                news["fatal"] = f"{problem}; use one of {', '.join(metrics)}."
                raise InputError(news["fatal"])
            if not math.isfinite(metrics[metric]):
                raise RunError(f"It diverged: its {metric} is {metrics[metric]} at step {event.step}.")
            curve[event.step] = metrics[metric]
            if event.is_last or not config["may_be_paused"]:
                tell(is_last=event.is_last)
        elif isinstance(event, Saved) and config["may_be_paused"]:  # Tune pauses a trial without letting it save
            tell()

    def train(console: Console) -> int:
        saving = task
        if config["may_be_paused"]:
            saving = task.with_values({"run.checkpoint_every": Plan.of(task).steps_between_validations})
        while True:
            try:
                return train_locked(saving, run, console, threading.Event(), False, [pause], watch, stop).step
            except QueueTimeout as error:  # other trials may hold the machines, which only the search knows
                tell(is_heartbeat=True, timed_out=error.problem, has_machines=False)

    try:
        search = run.split()[0].split()[0].with_retries(seconds(task.job.run.timeout))
        if problem := problem_here(search, SEARCH_FILE, task.job.data.root):  # this node may have joined late
            news["fatal"] = problem
            raise TransientError(problem)
        require_usable_gpu()
        with progress_console() as console:  # the search's lock covers its trials
            recall(train(console))
        news.update(state="finished", total_steps=read_status(run).total_steps)
    except (InputError, RunError) as error:
        has_saved = isinstance(error, RunStopped) and (stop.is_set() or read_status(run).step == pause.pauses_at)
        if not has_saved:  # else the next round, or the next start, continues it
            news.update(state="failed", error=str(error), is_retryable=isinstance(error, TransientError | RunStopped))
    tell(is_last=True)
