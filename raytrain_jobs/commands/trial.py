"""One trial of a search, in its own process: an ordinary run that tells Tune of each validation."""

import json
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from raytrain_jobs.commands.train import train_locked
from raytrain_jobs.config.section import seconds
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.engine.events import Event, Started, Validated
from raytrain_jobs.errors import InputError, PassingError, RunError, RunStopped
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from raytrain_jobs.storage.search import SEARCH_FILE
from raytrain_jobs.storage.status import read_status
from raytrain_jobs.tasks import build_task


def run_trial(config: dict[str, Any], report: Callable[[dict[str, Any]], None]) -> None:
    from raytrain_jobs.runtime.ray_probe import problem_here  # checking a search needs no Ray

    task, metric = build_task(json.loads(config["job"])), config["metric"]
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    curve: dict[int, float] = {}
    told_at = time.monotonic()
    news: dict[str, Any] = {"state": "running", "total_steps": 0, "is_last": False}

    def recall(through: int) -> None:
        curve.clear()
        rows = (row for row in read_history(run) if (row["split"], row["name"]) == ("val", metric))
        curve.update({row["step"]: row["value"] for row in rows if row["step"] <= through})

    def tell(is_heartbeat: bool = False, **changes: Any) -> None:
        nonlocal told_at
        news.update(changes)
        report(news | {"curve": json.dumps(list(curve.items())), "is_heartbeat": is_heartbeat})
        told_at = time.monotonic()

    def watch(event: Event) -> None:
        if time.monotonic() - told_at > seconds(task.job.run.timeout) / 10:
            tell(is_heartbeat=True)
        if isinstance(event, Started):
            recall(event.step)
            tell(total_steps=event.total_steps)
        elif isinstance(event, Validated):
            if metric not in (metrics := event.summary.metrics):
                news["fatal"] = (
                    f"tune.metric is {metric!r}, which this job does not report; use one of {', '.join(metrics)}."
                )
                raise InputError(news["fatal"])
            if not math.isfinite(metrics[metric]):
                raise RunError(f"It diverged: its {metric} is {metrics[metric]} at step {event.step}.")
            curve[event.step] = metrics[metric]
            tell(is_last=event.is_last)

    try:
        search = run.split()[0].split()[0].patient(seconds(task.job.run.timeout))
        if problem := problem_here(search, SEARCH_FILE, task.job.data.root):  # this node may have joined late
            news["fatal"] = problem
            raise PassingError(problem)
        with progress_console() as console:  # the search's lock covers its trials
            recall(train_locked(task, run, console, threading.Event(), watch=watch).step)
        news.update(state="finished", total_steps=read_status(run).total_steps)
    except (InputError, RunError) as error:
        news.update(state="failed", error=str(error), may_pass=isinstance(error, PassingError | RunStopped))
    tell(is_last=True)
