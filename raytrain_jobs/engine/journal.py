"""Rank 0's record of a run: history, weights, status, and the events for the console."""

import math
import time
from collections import deque
from statistics import fmean, median_low

from raytrain_jobs.engine.best import BestWeights
from raytrain_jobs.engine.evaluation import Validation
from raytrain_jobs.engine.events import Notice, Stepped, Validated
from raytrain_jobs.engine.hardware import peak_memory_bytes
from raytrain_jobs.engine.plan import Plan
from raytrain_jobs.engine.state import TrainState, portable
from raytrain_jobs.engine.step import StepOutcome
from raytrain_jobs.engine.task import Task, with_losses
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import History
from raytrain_jobs.storage.status import Scores, Start, read_status, update_status
from raytrain_jobs.storage.weights import Weights, write_weights

WINDOW_STEPS = 20


class Journal:
    def __init__(self, task: Task, plan: Plan, state: TrainState, worker: Worker, run: RunFolder) -> None:
        self._task, self._plan, self._state, self._worker, self._run = task, plan, state, worker, run
        self.history = History(run, state.progress.step, "tensorboard" in task.job.run.trackers)
        start = Start(step=state.progress.step, workers=worker.world_size)
        update_status(run, starts=[*read_status(run).starts, start])
        self._timings: deque[tuple[float, float]] = deque(maxlen=WINDOW_STEPS)
        self._began = (time.perf_counter(), state.progress.step)
        self.best = BestWeights(task, run, lambda text: worker.emit(Notice(text)))

    def stepped(self, outcome: StepOutcome, lr: float, seconds: float, means: dict[str, float] | None) -> None:
        """`means` is given at the end of a logging interval."""
        step = self._state.progress.step
        self._timings.append((seconds, outcome.data_seconds))
        step_time, data_time = (sum(column) / len(self._timings) for column in zip(*self._timings, strict=True))
        recent = self._state.progress.recent_losses or [outcome.losses]
        losses = {name: fmean(row[name] for row in recent) for name in outcome.losses}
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

    def validated(self, validation: Validation) -> None:
        progress, summary = self._state.progress, validation.summary
        step = progress.step
        self.history.add(step, "val", summary.metrics)
        for name, picture in validation.previews.items():
            self.history.add_picture(step, "val", name, picture)
        self.best.offer(self._state.scored_model, step, validation)
        self.history.flush()
        self.write_status("running")  # before the event, on which a search may end the run
        is_last = step == self._plan.total_steps or progress.stopped_early
        self._worker.emit(
            Validated(step, summary, self.best.scores is not None and self.best.scores.step == step, is_last)
        )
        if summary.warning and is_last:
            self._worker.emit(Notice(summary.warning))

    def write_last_weights(self) -> None:
        step, last = self._state.progress.step, self._state.progress.last
        scores = last if last and last.step == step else Scores(step=step, metrics={})
        tensors = portable(self._state.scored_model.state_dict())
        write_weights(self._run, "last", Weights(tensors, self._task.job.model_dump(), scores))

    def write_status(self, state: str) -> None:
        progress = self._state.progress
        update_status(
            self._run,
            state=state,
            step=progress.step,
            total_steps=self._plan.total_steps,
            stopped_early=progress.stopped_early,
            skipped_steps=progress.step - progress.updates,
            best=self.best.scores,
            last=progress.last,
        )
