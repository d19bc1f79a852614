"""run.json and search.json: the state and scores of a run or a search. This module alone writes them."""

import math
import os
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raytrain_jobs.errors import InputError
from raytrain_jobs.run_files import SEARCH_FILE, STATUS_FILE, TRIALS
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.lock import has_driver

Record = TypeVar("Record", bound=BaseModel)
State = Literal["running", "finished", "stopped", "failed"]
FORMAT = 1
AS_WRITTEN = "as-written"


class Scores(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")  # JSON has no NaN

    step: int
    metrics: dict[str, float]


class Start(BaseModel):
    step: int
    workers: int


class Status(BaseModel):
    format: int = FORMAT
    task: str
    state: State = "running"
    step: int = 0
    total_steps: int = 0
    stopped_early: bool = False
    stopped_by: str | None = None
    """The class of the callback that has asked for that."""
    skipped_steps: int = 0
    best: Scores | None = None
    last: Scores | None = None
    error: str | None = None
    headline: str | None = None
    """The name of the metric that picks the best weights."""
    starts: list[Start] = Field(default_factory=list)
    environment: dict[str, Any] = Field(default_factory=dict)
    """Library versions, processor and threads: what bit-exact results depend on."""


def require_known_format(version: int, path: str) -> None:
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, newer than this release's {FORMAT}; upgrade raytrain-jobs.")


def read_record(folder: RunFolder, name: str, kind: type[Record]) -> Record:
    values = folder.read_json(name)
    if isinstance(values, dict) and isinstance(values.get("format"), int):
        require_known_format(values["format"], folder.path(name))
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fix = "choose another name, or use --fresh"
        raise InputError(f"{folder.path(name)} is not the status of a run; {fix}.") from error


def read_status(run: RunFolder) -> Status:
    return read_record(run, STATUS_FILE, Status)


def record_new_run(run: RunFolder, task: str, total_steps: int, headline: str) -> None:
    _write(run, Status(task=task, total_steps=total_steps, headline=headline))


def record_state(run: RunFolder, state: State, error: str | None = None) -> None:
    """The driver's word on a run that it continues, or whose loop has ended without saying how."""
    _update(run, state=state, error=error)


def record_start(run: RunFolder, start: Start) -> None:
    _update(run, starts=[*read_status(run).starts, start])


def record_environment(run: RunFolder, environment: dict[str, str | int]) -> None:
    _update(run, environment=environment)


def record_best(run: RunFolder, best: Scores) -> None:
    _update(run, best=best)


def record_progress(run: RunFolder, now: Status) -> None:
    """Of the fields that `now` was given."""
    _update(run, **{name: getattr(now, name) for name in now.model_fields_set})


def _update(run: RunFolder, **changes: object) -> None:
    _write(run, read_status(run).model_copy(update=changes))


def _write(run: RunFolder, status: Status) -> None:
    run.write(STATUS_FILE, status.model_dump_json(indent=2).encode() + b"\n")


class Trial(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: str
    params: dict[str, Any]
    state: State = "running"
    """`stopped` is by the scheduler. A trial that was interrupted stays `running`, and is continued."""
    curve: list[tuple[int, float]] = Field(default_factory=list)
    """The step and the metric of each validation."""
    total_steps: int = 0
    error: str | None = None
    is_retryable: bool = Field(default=False, alias="may_pass")
    """It failed for a fault of the machines, so the next start continues it."""
    first_params: dict[str, Any] | None = None
    """What its run began with, where that is not `params`: after a takeover, and in a repeat."""
    changes: list[dict[str, Any]] = Field(default_factory=list)
    """Its run's `train.changes`."""
    copies: str | None = None
    """The trial whose run it has yet to copy."""

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0


class Repeat(Trial):
    of: str | None
    """The trial that it repeats; None is the job as written."""
    seed: int


class Takeover(BaseModel):
    """In population-based training, `trial` has gone on from the weights of `donor`, with `params`."""

    step: int
    trial: str
    donor: str
    params: dict[str, Any]
    given_up: list[tuple[int, float]]
    """The end of the curve that it had."""


class Verdict(BaseModel):
    """What the repeats say. The figures are over their seeds alone, which had no part in picking the finalists."""

    best: str
    finalist: str
    """The one with the best mean."""
    means: dict[str, float]
    """By finalist, and for `as-written`."""
    gain: float
    """Of that finalist over the job as written; positive is better."""
    noise: float
    """The least gain that is significant at 5%, by a paired t-test that allows for the number of finalists."""

    @property
    def sentence(self) -> str:
        scores = f"{self.means[self.finalist]:.4g}, against {self.means[AS_WRITTEN]:.4g} for the job as written"
        outcome = "exceeds" if self.gain > self.noise else "does not exceed"
        gain = f"The gain of {self.gain:.3g} {outcome} the noise of {self.noise:.3g}."
        return f"With other seeds, {self.finalist} averages {scores}. {gain}"


class Search(BaseModel):
    """Every trial of a search. Tune's own state is never read."""

    format: int = FORMAT
    task: str
    metric: str
    mode: Literal["min", "max"]
    state: State = "running"
    seconds: float = 0.0
    trials: list[Trial] = Field(default_factory=list)
    takeovers: list[Takeover] = Field(default_factory=list)
    judged_step: int = 0
    """Where population-based training has last compared the trials."""
    repeats: list[Repeat] = Field(default_factory=list)
    verdict: Verdict | None = None
    effects: dict[str, float] = Field(default_factory=dict)
    """By parameter, the largest first: the share of the variance in the trials' ranks that it explains."""

    @property
    def sign(self) -> int:
        """A score times this is the larger the better."""
        return 1 if self.mode == "max" else -1

    def first_params(self, trial: Trial) -> dict[str, Any]:
        """The changes to the job as written with which its run began."""
        if trial.first_params is not None:
            return trial.first_params
        return {} if trial is self.trials[0] else trial.params

    def score(self, trial: Trial) -> float | None:
        """Its best validation."""
        scores = [score for _, score in trial.curve if math.isfinite(score)]
        return (max if self.mode == "max" else min)(scores, default=None)

    @property
    def best(self) -> Trial | None:
        """Of the trials that ran to their end, if any did: only their scores can be had again by training."""
        if self.verdict:
            return next(trial for trial in self.trials if trial.name == self.verdict.best)
        scored = [trial for trial in self.trials if self.score(trial) is not None and trial.state != "failed"]
        candidates = [trial for trial in scored if trial.state == "finished"] or scored
        if self.judged_step:  # in a population, no trial is stopped for being poor
            candidates += scored
        return (max if self.mode == "max" else min)(candidates, key=lambda t: self.score(t) or 0.0, default=None)

    def row(self, trial: Trial) -> dict[str, Any]:
        own = {"trial": trial.name, "state": trial.state, "step": trial.step, self.metric: self.score(trial)}
        return own | trial.params


def read_search(folder: RunFolder) -> Search:
    return read_record(folder, SEARCH_FILE, Search)


def write_search(folder: RunFolder, search: Search) -> None:
    folder.write(SEARCH_FILE, search.model_dump_json(indent=1, by_alias=True).encode() + b"\n")


def trial_folder(folder: RunFolder, trial: Trial) -> RunFolder:
    return folder.child(f"{TRIALS}/{trial.name}")


def is_in_live_search(run: RunFolder) -> bool:
    """A trial has no lock of its own: its driver is its search's."""
    real = RunFolder(os.path.realpath(run.root)) if run.is_local else run
    search, name = real.split()[0].split()
    return name == TRIALS and search.is_search and has_driver(search)


def best_run(folder: RunFolder) -> RunFolder:
    """A search's folder stands for its best trial, and a run's for itself."""
    if not folder.is_search:
        return folder
    if (best := read_search(folder).best) is None:
        raise InputError(f"{folder.location} is a search in which no trial has a score yet; continue it with `tune`.")
    return trial_folder(folder, best)
