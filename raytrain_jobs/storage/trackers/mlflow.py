"""MLflow. MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME say where."""

import os
import time
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from raytrain_jobs.config.section import flatten
from raytrain_jobs.storage.trackers.base import Tracker

_STATES = {"finished": "FINISHED", "failed": "FAILED"}


class Remote(Tracker):
    def __init__(self, identity: str, job: dict[str, Any]) -> None:
        self._client, self._metrics = MlflowClient(), list[Metric]()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "raytrain-jobs")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        if earlier := self._client.search_runs([experiment], f"tags.raytrain_jobs_id = '{identity}'"):
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, "RUNNING")
        else:
            self._id = self._client.create_run(
                experiment, tags={"raytrain_jobs_id": identity}, run_name=job["name"]
            ).info.run_id
        self._may_repeat = bool(earlier)
        if not earlier or not earlier[0].data.params:
            self._client.log_batch(
                self._id, params=[Param(key, str(value)[:500]) for key, value in flatten(job).items()]
            )

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._metrics += [Metric(name, value, int(1000 * time.time()), step) for name, value in values.items()]

    def flush(self) -> None:
        metrics, self._metrics = self._metrics, []
        # An answer may have been lost after the server stored the last ones.
        stored = (
            {
                (name, metric.step)
                for name in {metric.key for metric in metrics}
                for metric in self._client.get_metric_history(self._id, name)
            }
            if self._may_repeat
            else set()
        )
        self._client.log_batch(self._id, [metric for metric in metrics if (metric.key, metric.step) not in stored])
        self._may_repeat = False

    def close(self, state: str = "finished") -> None:
        self._client.set_terminated(self._id, _STATES.get(state, "KILLED"))
