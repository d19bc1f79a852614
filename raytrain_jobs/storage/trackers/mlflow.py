"""MLflow. MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME say where."""

import logging
import os
import re
import time
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from raytrain_jobs.config.section import flatten
from raytrain_jobs.storage.trackers import Tracker

log = logging.getLogger(__name__)
_STATES = {"finished": "FINISHED", "failed": "FAILED"}
_LONGEST_NAME = 250


def _accepted_names(names: Collection[str]) -> dict[str, str]:
    """MLflow refuses a whole batch for one name that has a sign such as @, or that a path would not keep as it is."""
    plain = {
        name: "/".join(part if part.strip(".") else "_" for part in re.sub(r"[^\w.\- :/]", "_", name).split("/"))
        for name in names
    }
    uses = Counter(plain.values())
    for name, new in plain.items():
        if len(new) > _LONGEST_NAME or (new != name and uses[new] > 1):
            plain[name] = f"{new[: _LONGEST_NAME - 9]}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
    return plain


class MlflowTracker(Tracker):
    def __init__(self, identity: str, job: dict[str, Any]) -> None:
        self._client, self._metrics, self._renamed = MlflowClient(), list[Metric](), set[str]()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "raytrain-jobs")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        if earlier := self._client.search_runs([experiment], f"tags.raytrain_jobs_id = '{identity}'"):
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, "RUNNING")
        else:
            created = self._client.create_run(experiment, tags={"raytrain_jobs_id": identity}, run_name=job["name"])
            self._id = created.info.run_id
        self._may_repeat = bool(earlier)
        if not earlier or not earlier[0].data.params:
            values = flatten(job)
            params = [Param(new, str(values[key])[:500]) for key, new in _accepted_names(values).items()]
            self._client.log_batch(self._id, params=params)

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, new in _accepted_names(values).items():
            self._metrics.append(Metric(new, values[name], int(1000 * time.time()), step))
            if new != name and name not in self._renamed:
                self._renamed.add(name)
                log.info("MLflow does not take the name %s, so there it is %s.", name, new)

    def flush(self) -> None:
        metrics, self._metrics = self._metrics, []
        # An answer may have been lost after the server stored the last ones.
        names = {metric.key for metric in metrics if self._may_repeat}
        stored = {(name, metric.step) for name in names for metric in self._client.get_metric_history(self._id, name)}
        self._client.log_batch(self._id, [metric for metric in metrics if (metric.key, metric.step) not in stored])
        self._may_repeat = False

    def close(self, state: str) -> None:
        self._client.set_terminated(self._id, _STATES.get(state, "KILLED"))
