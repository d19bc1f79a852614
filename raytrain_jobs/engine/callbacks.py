"""The loop's hooks, and the run logger, which records history, weights and status on rank 0."""

import math
import time
from collections import deque
from collections.abc import Callable
from statistics import fmean, median_low

from torch import Tensor, nn

from raytrain_jobs.engine.evaluation import Validation
from raytrain_jobs.engine.own_callbacks import Run
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.engine.state import TrainState, portable
from raytrain_jobs.engine.step import StepOutcome
from raytrain_jobs.engine.task import TaskParts, with_losses
from raytrain_jobs.engine.worker import Worker, peak_memory_bytes
from raytrain_jobs.errors import name_some
from raytrain_jobs.events import Notice, Stepped, Validated
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import History
from raytrain_jobs.storage.records import Scores, State, Status, record_progress
from raytrain_jobs.storage.weights import Weights, checked_best, read_details, weights_file, write_best

WINDOW_STEPS = 20


class Callback:
    """The loop calls these on each worker that it is given to. The run logger and the drill are two."""

    pauses_at: int | None = None
    """A step after whose validation the run saves and stops."""

    def before_step(self, step: int, worker: Worker) -> None:
        """`step` steps have been taken."""

    def after_step(self, outcome: StepOutcome, lr: float, seconds: float, means: dict[str, float] | None) -> None:
        """`means` are the losses of a logging interval that has just ended."""

    def after_validation(self, validation: Validation) -> None:
        """The state already has its scores."""


def is_same_score(score: float, other: float) -> bool:
    """Up to what another machine's rounding does."""
    return math.isclose(score, other, rel_tol=1e-4)


class BestWeights:
    """The file may be newer than the checkpoint, so it is the file's score that a validation has to beat."""

    def __init__(self, task: TaskParts, run: RunFolder, tell: Callable[[str], None]) -> None:
        self._task, self._run, self._tell = task, run, tell
        self._read()

    def _read(self) -> Weights | None:
        best = checked_best(self._run, self._tell)
        self.scores = best.scores if best else None
        self._checksums = read_details(self._run, self.scores).get("checksums") if best and best.is_intact else None
        return best

    @property
    def score(self) -> float | None:
        score = self.scores.metrics.get(self._task.training.headline.name, math.nan) if self.scores else math.nan
        return score if math.isfinite(score) else None

    def to_score_again(self, newest: Validation) -> Weights | None:
        """The best weights, unless they are known to have been scored on the data of `newest`."""
        if self.scores is None or (self._checksums == newest.checksums and self._run.exists(weights_file("best"))):
            return None
        return self._read()

    def scored_again(self, best: Weights, validation: Validation) -> None:
        name, before = self._task.training.headline.name, self.score
        now = validation.summary.metrics[name]
        if before is not None and not is_same_score(before, now):
            rows = zip(validation.scores, validation.checksums, self._checksums or (), strict=False)
            changed = [row["sample"] for row, new, old in rows if new != old]
            cause = f"The labels or inputs of the val samples {name_some(changed)} have changed. " if changed else ""
            scores = f"their {name} was {before:.4g} and is now {now:.4g}"
            self._tell(f"{cause}The best weights, of step {best.scores.step}, were scored again: {scores}.")
        self._write(best.tensors, best.scores.step, validation)

    def offer(self, model: nn.Module, step: int, validation: Validation) -> None:
        score = validation.summary.metrics[self._task.training.headline.name]
        if math.isfinite(score) and self._task.training.headline.beats(score, self.score):
            self._write(portable(model.state_dict()), step, validation)

    def _write(self, tensors: dict[str, Tensor], step: int, validation: Validation) -> None:
        summary, self._checksums = validation.summary, validation.checksums
        self.scores = Scores(step=step, metrics=summary.metrics)
        details = {"table": summary.table, "confusion": summary.confusion, "scores": validation.scores}
        weights = Weights(tensors, self._task.job.model_dump(), self.scores)
        write_best(self._run, weights, details | {"checksums": self._checksums}, validation.worst)


class RunLogger(Callback):
    """On rank 0: writes the history, the status and the best weights, and tells the driver."""

    def __init__(self, task: TaskParts, plan: Plan, state: TrainState, worker: Worker, run: RunFolder) -> None:
        self._task, self._plan, self._state, self._worker, self._run = task, plan, state, worker, run
        self.history = History(run, state.progress.step, "tensorboard" in task.job.run.trackers)
        self._timings: deque[tuple[float, float]] = deque(maxlen=WINDOW_STEPS)
        self._began = (time.perf_counter(), state.progress.step)
        self.best = BestWeights(task, run, lambda text: worker.emit(Notice(text)))

    def after_step(self, outcome: StepOutcome, lr: float, seconds: float, means: dict[str, float] | None) -> None:
        step = self._state.progress.step
        self._timings.append((seconds, outcome.data_seconds))
        step_time, data_time = (sum(column) / len(self._timings) for column in zip(*self._timings, strict=True))
        recent = self._state.progress.recent_losses or [outcome.losses]
        losses = {name: fmean(row[name] for row in recent if name in row) for name in outcome.losses}
        rate, memory = self._task.job.train.batch_size / step_time, peak_memory_bytes(self._worker.device)
        # The time since the start includes validations and saves, which are still to come as well.
        pace = (time.perf_counter() - self._began[0]) / (step - self._began[1])
        epoch = math.ceil(step / self._plan.steps_per_epoch)
        seconds_left = pace * (self._plan.total_steps - step)
        self._worker.emit(Stepped(step, epoch, losses, lr, rate, data_time / step_time, memory, seconds_left))
        if means is not None:
            speed = {"samples_per_second": rate, "step_time": step_time, "data_time": data_time}
            median = {"loss_median": median_low(row["loss"] for row in recent)}
            own = median | speed | {"lr": lr, "peak_memory_bytes": memory}
            self.history.add(step, "train", with_losses(own, means))
            for name, picture in outcome.pictures.items():
                self.history.add_picture(step, "train", name, picture)

    def after_validation(self, validation: Validation) -> None:
        progress, summary = self._state.progress, validation.summary
        step = progress.step
        self.history.add(step, "val", summary.metrics)
        for name, picture in validation.previews.items():
            self.history.add_picture(step, "val", name, picture)
        self.history.flush()
        self.write_status("running")  # before the event, on which a search may end the run
        is_last = step == self._plan.total_steps or progress.stopped_early
        is_best = self.best.scores is not None and self.best.scores.step == step
        self._worker.emit(Validated(step, summary.metrics, summary.table, is_best, is_last))
        if summary.warning and is_last:
            self._worker.emit(Notice(summary.warning))

    def add_own(self, run: Run) -> None:
        """What the user's callbacks have logged."""
        self.history.add(run.step, "callback", run.numbers)
        for name, picture in run.pictures.items():
            self.history.add_picture(run.step, "callback", name, picture)

    def last_weights(self) -> Weights:
        step, last = self._state.progress.step, self._state.progress.last
        scores = last if last and last.step == step else Scores(step=step, metrics={})
        tensors = portable(self._state.scored_model.state_dict())
        return Weights(tensors, self._task.job.model_dump(), scores)

    def write_status(self, state: State) -> None:
        record_progress(self._run, self.status(state))

    def status(self, state: State) -> Status:
        progress = self._state.progress
        return Status(
            task=self._task.job.task,
            state=state,
            step=progress.step,
            total_steps=self._plan.total_steps,
            stopped_early=progress.stopped_early,
            stopped_by=progress.stopped_by,
            skipped_steps=progress.step - progress.updates,
            best=self.best.scores,
            last=progress.last,
        )
