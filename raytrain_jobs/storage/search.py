"""search.json: every trial of a search. Tune's own state is never read."""

import math
import os
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.lock import has_driver
from raytrain_jobs.storage.status import FORMAT, read_record

SEARCH_FILE = "search.json"
TRIALS = "trials"


class Trial(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: str
    params: dict[str, Any]
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    """`stopped` is by the scheduler. A trial that was interrupted stays `running`, and is continued."""
    curve: list[tuple[int, float]] = Field(default_factory=list)
    """The step and the metric of each validation."""
    total_steps: int = 0
    error: str | None = None
    may_pass: bool = False
    """It failed for a fault of the machines, so the next start continues it."""

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0


class Search(BaseModel):
    format: int = FORMAT
    task: str
    metric: str
    mode: Literal["min", "max"]
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    seconds: float = 0.0
    trials: list[Trial] = Field(default_factory=list)

    def score(self, trial: Trial) -> float | None:
        """Its best validation."""
        scores = [score for _, score in trial.curve if math.isfinite(score)]
        return (max if self.mode == "max" else min)(scores, default=None)

    @property
    def best(self) -> Trial | None:
        """Of the trials that ran to their end, if any did: only their scores can be had again by training."""
        scored = [trial for trial in self.trials if self.score(trial) is not None and trial.state != "failed"]
        candidates = [trial for trial in scored if trial.state == "finished"] or scored
        return (max if self.mode == "max" else min)(candidates, key=lambda t: self.score(t) or 0.0, default=None)

    def row(self, trial: Trial) -> dict[str, Any]:
        return {
            "trial": trial.name,
            "state": trial.state,
            "step": trial.step,
            self.metric: self.score(trial),
        } | trial.params


def read_search(folder: RunFolder) -> Search:
    return read_record(folder, SEARCH_FILE, Search)


def write_search(folder: RunFolder, search: Search) -> None:
    folder.write(SEARCH_FILE, search.model_dump_json(indent=1).encode() + b"\n")


def trial_folder(folder: RunFolder, trial: Trial) -> RunFolder:
    return folder.child(f"{TRIALS}/{trial.name}")


def is_in_live_search(run: RunFolder) -> bool:
    """A trial has no lock of its own: its driver is its search's."""
    real = RunFolder(os.path.realpath(run.root)) if run.is_local else run
    search, name = real.split()[0].split()
    return name == TRIALS and search.is_file(SEARCH_FILE) and has_driver(search)


def best_run(folder: RunFolder) -> RunFolder:
    """A search's folder stands for its best trial, and a run's for itself."""
    if not folder.is_file(SEARCH_FILE):
        return folder
    if (best := read_search(folder).best) is None:
        raise InputError(f"{folder.location} is a search in which no trial has a score yet; continue it with `tune`.")
    return trial_folder(folder, best)
