"""The progress of a submitted job, as lines of JSON in its log: the one thing of a job that Ray's Jobs API can read.

`status` takes the last such line, and `logs` leaves them out.
"""

import math
import os
import re
import time
from contextlib import suppress
from typing import IO, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raytrain_jobs.errors import InputError
from raytrain_jobs.events import Event, Queued, Saved, Started, Stepped, Validated
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import Search, read_status

SWITCH = "RAYTRAIN_JOBS_STATUS_LINES"
_PREFIX = "raytrain-jobs-status "
_SECONDS_BETWEEN_LINES = 5


class Progress(BaseModel):
    """One release may read what another wrote, so fields are only ever added."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    run: str | None = None
    state: str = "starting"
    waiting_for: str | None = None
    step: int | None = None
    total_steps: int | None = None
    saved_step: int | None = None
    seconds_left: float | None = None
    loss: float | None = None
    metric: str | None = None
    score: float | None = None
    best: float | None = None
    trials: dict[str, int] = Field(default_factory=dict)


def last_progress(log: str) -> Progress:
    for line in reversed(log.splitlines()):
        if line.startswith(_PREFIX):
            with suppress(ValidationError):  # it is still being written
                return Progress.model_validate_json(line.removeprefix(_PREFIX))
    return Progress()


def without_status_lines(log: str) -> str:
    """And without the colour codes that Ray puts into its own lines."""
    return re.sub(rf"(?m)^{_PREFIX}.*\n?|\x1b\[[\d;]*m", "", log)


class _StatusLines:
    def __init__(self, stream: IO[str], folder: RunFolder) -> None:
        self._stream, self._folder, self._is_on = stream, folder, bool(os.environ.get(SWITCH))
        self._progress, self._written_at = Progress(run=str(folder.location)), -math.inf

    def __enter__(self) -> Self:
        self._write()
        return self

    def __exit__(self, *exception: object) -> None:
        self._write(**self._as_recorded(), seconds_left=None, waiting_for=None)

    def _as_recorded(self) -> dict[str, object]:
        raise NotImplementedError

    def _write(self, **changes: object) -> None:
        self._progress, self._written_at = self._progress.model_copy(update=changes), time.monotonic()
        if self._is_on:
            self._stream.write(f"{_PREFIX}{self._progress.model_dump_json(ensure_ascii=True)}\n")
            self._stream.flush()


class RunStatusLines(_StatusLines):
    def show(self, event: Event) -> None:
        if not self._is_on:
            return
        match event:
            case Queued():
                self._write(**self._as_recorded(), state="queued", waiting_for=event.text, seconds_left=None)
            case Started():
                at = {"step": event.step, "total_steps": event.total_steps, "saved_step": event.step or None}
                self._write(**self._as_recorded() | at, state="running", waiting_for=None, loss=None)
            case Stepped():
                is_due = self._progress.loss is None or time.monotonic() - self._written_at > _SECONDS_BETWEEN_LINES
                now = {"step": event.step, "loss": event.losses["loss"], "seconds_left": round(event.seconds_left, 1)}
                self._progress = self._progress.model_copy(update=now)
                if is_due:
                    self._write()
            case Validated():
                score = event.metrics.get(self._progress.metric or "")
                self._write(score=score, best=score if event.is_best else self._progress.best)
            case Saved():
                self._write(saved_step=event.step)

    def _as_recorded(self) -> dict[str, object]:
        with suppress(InputError, OSError):  # the run may have failed before it had a record
            if self._is_on:
                status = read_status(self._folder)
                kept = {"score": status.last, "best": status.best}
                scores = {key: one.metrics.get(status.headline or "") if one else None for key, one in kept.items()}
                step = max(status.step, self._progress.step or 0)
                return scores | {"metric": status.headline, "step": step, "total_steps": status.total_steps}
        return {}


class SearchStatusLines(_StatusLines):
    def __init__(self, stream: IO[str], folder: RunFolder, search: Search, trial_count: int) -> None:
        super().__init__(stream, folder)
        self._search, self._count = search, trial_count
        self._began, self._ended_before = time.monotonic(), self._ended

    @property
    def _ended(self) -> int:
        return sum(trial.state != "running" for trial in self._search.trials)

    def show(self, queued: Queued | None = None) -> None:
        news = self._ended - self._ended_before
        left = round((time.monotonic() - self._began) / news * (self._count - self._ended), 1) if news else None
        state = "queued" if queued else "running"
        self._write(**self._as_recorded(), state=state, waiting_for=queued and queued.text, seconds_left=left)

    def _as_recorded(self) -> dict[str, object]:
        search = self._search
        return {
            "step": sum(trial.step for trial in search.trials),
            "metric": search.metric,
            "best": search.score(search.best) if search.best else None,
            "trials": {"ended": self._ended, "total": max(self._count, len(search.trials))},
        }
