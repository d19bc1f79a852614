"""Sends the history to MLflow and W&B from a thread, so that training never waits for them.

They cannot forget a step, so they get only those that a checkpoint covers, which no restart repeats.
"""

import hashlib
import logging
import os
import pkgutil
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError
from raytrain_jobs.run_files import TRACKERS
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from raytrain_jobs.storage.records import read_status
from raytrain_jobs.storage.stored import stored_values
from raytrain_jobs.storage.trackers import Tracker

log = logging.getLogger(__name__)

_LAST_WAIT_SECONDS = 60
_CLASSES = {"mlflow": f"{__package__}.mlflow:MlflowTracker", "wandb": f"{__package__}.wandb:WandbTracker"}
TRACKER_DESTINATIONS = {
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
    "wandb": ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE", "WANDB_BASE_URL"),
}
_UNREACHABLE = (
    "The tracker %s cannot be reached (%s). Training goes on; what it misses is sent at a later checkpoint, "
    "or when the command is run again."
)
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # the next checkpoint tries again
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
}


def remote_trackers(job: Job) -> list[str]:
    names: list[str] = sorted(set(job.run.trackers) - {"tensorboard"})
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"run.trackers has {name}, which is not installed; install this package's [{name}] extra.")
    return names


@contextmanager
def forwarding(job: Job, run: RunFolder) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each step up to which the history is final."""
    senders = [_Sender(name, run) for name in remote_trackers(job)]

    def send_through(step: int | None) -> None:
        for sender in senders:
            sender.steps.put(step)

    try:
        yield send_through
    finally:
        send_through(None)
        for sender in senders:
            sender.join(_LAST_WAIT_SECONDS)


class _Sender(threading.Thread):
    def __init__(self, tracker: str, run: RunFolder) -> None:
        super().__init__(name=tracker, daemon=True)
        self.steps: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._folder, self._file = run, f"{TRACKERS}/{tracker}.json"
        self._tracker: Tracker | None = None
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        self.start()

    def run(self) -> None:
        final = 0
        while (step := self.steps.get()) is not None:
            final = step
            if self.steps.empty():
                self._send(final, is_last=False)
        self._send(final, is_last=True)

    def _record(self) -> dict[str, Any]:
        """Another destination gets the history from the start. Its address may hold a password, and is hashed."""
        values = [os.environ.get(name, "") for name in TRACKER_DESTINATIONS[self.name]]
        place, of_first = (hashlib.sha256(text.encode()).hexdigest()[:8] for text in ("\n".join(values), values[0]))
        record = self._folder.read_json(self._file) if self._folder.exists(self._file) else {"place": None}
        if record["place"] != place:
            kept = record if record["place"] == of_first else {"id": uuid.uuid4().hex, "sent_through": 0}  # before 0.7
            self._folder.write_json(self._file, record := kept | {"place": place})
        return record

    def _send(self, final: int, is_last: bool) -> None:
        run = self._folder
        try:
            record, status = self._record(), read_status(run)
            final = status.step if status.state == "finished" else final
            kind = pkgutil.resolve_name(_CLASSES[self.name])
            self._tracker = self._tracker or kind(record["id"], stored_values(run))
            if final > record["sent_through"]:
                rows = (row for row in read_history(run, record["sent_through"]) if row["step"] <= final)
                for step, group in groupby(rows, lambda row: row["step"]):
                    self._tracker.add_scalars(step, {f"{row['split']}/{row['name']}": row["value"] for row in group})
                self._tracker.flush()
                run.write_json(self._file, record | {"sent_through": final})
            if is_last:
                self._tracker.close(status.state)
        except Exception as error:  # whatever a tracker's client raises
            self._tracker = None
            log.debug("%s failed.", self.name, exc_info=True)
            log.warning(_UNREACHABLE, self.name, type(error).__name__)
