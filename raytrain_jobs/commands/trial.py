"""One trial of a search, in its own process: an ordinary run that tells Tune of each validation."""

import json
import math
import threading
from collections.abc import Callable
from typing import Any

from raytrain_jobs.commands.train import train_locked
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.engine.events import Event, Started, Validated
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from raytrain_jobs.storage.status import read_status
from raytrain_jobs.tasks import build_task


def run_trial(config: dict[str, Any], report: Callable[[dict[str, Any]], None]) -> None:
    task, metric = build_task(json.loads(config["job"])), config["metric"]
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    curve: dict[int, float] = {}
    news: dict[str, Any] = {"state": "running", "total_steps": 0, "is_last": False}

    def recall(through: int) -> None:
        curve.clear()
        rows = (row for row in read_history(run) if (row["split"], row["name"]) == ("val", metric))
        curve.update({row["step"]: row["value"] for row in rows if row["step"] <= through})

    def tell(**changes: Any) -> None:
        news.update(changes)
        report(news | {"curve": json.dumps(list(curve.items()))})

    def watch(event: Event) -> None:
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
        with progress_console() as console:  # the search's lock covers its trials
            recall(train_locked(task, run, console, threading.Event(), watch=watch).step)
        news.update(state="finished", total_steps=read_status(run).total_steps)
    except (InputError, RunError) as error:
        news.update(state="failed", error=str(error))
    tell(is_last=True)
