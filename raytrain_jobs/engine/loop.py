"""The one training loop. Every runtime and every task goes through `train`."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from raytrain_jobs.config.loading import job_at
from raytrain_jobs.config.section import seconds
from raytrain_jobs.engine.background import Background
from raytrain_jobs.engine.callbacks import WINDOW_STEPS, Callback, RunLogger, is_same_score
from raytrain_jobs.engine.evaluation import Validation, checksum, gather_totals, validate
from raytrain_jobs.engine.kernels import deterministic_kernels, training_kernels
from raytrain_jobs.engine.loading import TrainingLoader
from raytrain_jobs.engine.optimizers import move_rows
from raytrain_jobs.engine.own_callbacks import HOOKS, Run
from raytrain_jobs.engine.profiling import TimeAccount, Tracer, steps_to_trace
from raytrain_jobs.engine.run_setup import newest_snapshot, require_same_samples, settle_hardware, starting_state
from raytrain_jobs.engine.sampling import Plan, Purpose, restored_generators, seed_generators
from raytrain_jobs.engine.schedules import monitored_score
from raytrain_jobs.engine.state import Progress
from raytrain_jobs.engine.step import Signals, Stepper, start_training_mode
from raytrain_jobs.engine.task import Batch, MovedRows, TaskParts, Totals, with_losses
from raytrain_jobs.engine.worker import Worker, torch_threads
from raytrain_jobs.errors import RunError, name_some
from raytrain_jobs.events import Notice, Saved, Started
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import Scores, Start, State, record_progress, record_start
from raytrain_jobs.storage.scratch import scratch_folder
from raytrain_jobs.storage.timing import write_timing
from raytrain_jobs.storage.weights import (
    Snapshot,
    new_checkpoint_name,
    prune_checkpoints,
    write_checkpoint,
    write_weights,
)

MAX_FAULTS_IN_A_ROW = 10
_PREEMPTION_POLL_SECONDS = 2.0
_ANEW = " (a changed job needs --fresh or another name)."


def train(task: TaskParts, worker: Worker, run: RunFolder, callbacks: Sequence[Callback] = ()) -> None:
    """Trains a resolved job in a run folder that `open_run` has prepared."""
    require_same_samples(task, run)
    with ExitStack() as stack:
        stack.enter_context(restored_generators(worker.device))
        task, threads = settle_hardware(task, worker, run)
        stack.enter_context(torch_threads(threads))
        if task.job.train.exact:
            stack.enter_context(deterministic_kernels(lambda text: worker.emit(Notice(text))))
        hooks, snapshot, is_first = list(callbacks), newest_snapshot(worker, run), True
        while True:  # at each of train.changes, all is built anew, just as when the run is continued there
            loop, snapshot = _Loop(_with_changes(task, snapshot), worker, run, hooks, snapshot), None
            if is_first and worker.rank == 0 and task.job.run.profile:
                hooks.append(stack.enter_context(closing(loop.tracer())))
            if (snapshot := loop.run(is_first)) is None:
                return
            del loop
            is_first = False


def _with_changes(task: TaskParts, snapshot: Snapshot | None) -> TaskParts:
    job = job_at(task.job, Progress.model_validate(snapshot.values["progress"]).steps_done if snapshot else 0)
    return task if job is task.job else task.rebuilt(job)


class _Loop:
    """From a start or one of `train.changes`, to a stop or the next of them."""

    def __init__(
        self, task: TaskParts, worker: Worker, folder: RunFolder, hooks: Sequence[Callback], snapshot: Snapshot | None
    ) -> None:
        self.task, self.job, self.worker, self.folder, self.hooks = task, task.job, worker, folder, hooks
        self.plan = Plan.of(task)
        self.state = starting_state(task, self.plan, worker, snapshot)
        self.progress = self.state.progress
        self.build_stepper()
        self.logger = RunLogger(task, self.plan, self.state, worker, folder) if worker.rank == 0 else None
        self.loader = TrainingLoader(task, self.plan, worker)
        self.time = TimeAccount(self.loader, worker, folder, is_resumed=self.progress.step > 0)
        self.next_change = next((one for one in self.job.train.changes if one.step > self.progress.steps_done), None)
        self.saved_at = self.asked_at = time.monotonic()
        self.upload: Background | None = None

    @property
    def callbacks(self) -> list[Callback]:
        return [self.logger, self.time, *self.hooks] if self.logger else [*self.hooks]

    def tracer(self) -> Tracer:
        choice, done, total = self.job.run.profile, self.progress.step, self.plan.total_steps
        if not (steps := steps_to_trace(choice, done, total)):
            self.worker.emit(Notice(f"run.profile is {choice}, but the run is at step {done} of {total}: no trace."))
        return Tracer(steps, self.worker, self.folder)

    @property
    def took_last_step(self) -> bool:
        return self.progress.step >= self.plan.total_steps

    @property
    def finished(self) -> bool:
        return (self.took_last_step or self.progress.stopped_early) and not self.progress.validation_due

    @property
    def is_paused(self) -> bool:
        return any(hook.pauses_at and self.progress.steps_done >= hook.pauses_at for hook in self.hooks)

    @property
    def is_at_change(self) -> bool:
        return self.next_change is not None and self.progress.steps_done == self.next_change.step

    def run(self, is_first: bool) -> Snapshot | None:
        """Returns the state, if the run is to go on with changed values."""
        worker, step = self.worker, self.progress.step
        with ExitStack() as stack:
            if self.logger:
                stack.enter_context(closing(self.logger.history))
            if is_first:
                if self.logger:
                    record_start(self.folder, Start(step=step, workers=worker.world_size))
                where = worker.world_size, worker.device.type, self.job.train.precision
                worker.emit(Started(step, self.plan.total_steps, *where))
            self.call_own("on_start", step)
            self.follow_callbacks()
            try:
                stopped = self.take_steps(stack.enter_context(closing(self.loader.batches(step))))
            except Exception:
                with suppress(
                    Exception
                ):  # the checkpoint is still good, and nothing may be written once the run has ended
                    self.finish_upload(waits=worker.rank == 0)
                raise
            if self.logger:
                self.time.warn_if_starved()
            self.record("finished" if self.finished else "stopped" if stopped else "running")
        if self.finished or stopped or not self.next_change:
            return None
        values = ", ".join(f"{key}={value}" for key, value in self.next_change.values.items())
        worker.emit(Notice(f"After step {self.progress.step}: {values}."))
        return self.state.snapshot(gather_totals(self.state.epoch_totals, worker))

    def take_steps(self, batches: Iterator[Batch]) -> bool:
        """Returns whether it was told to stop."""
        worker, stopped = self.worker, self.is_paused
        while not (self.finished or stopped or self.is_at_change):
            signals = Signals() if self.progress.validation_due else self.step(batches)
            # Whatever else writes the status, forks or talks to Ray Train comes after the upload.
            self.finish_upload(waits=self.progress.validation_due or signals.ask_about_preemption)
            preempted = signals.ask_about_preemption and worker.is_preempted()
            # A validation can outlast a grace period, so it is left for the next start.
            validated = False
            if self.progress.validation_due and not (signals.stop or preempted):
                with self.time.spent_on("validation"):
                    validated = self.validate()
            stopped = signals.stop or (self.progress.validation_due and not preempted) or self.is_paused
            # The next loop's clock starts anew, so without this frequent changes would leave no checkpoint.
            ends = stopped or self.finished or self.is_at_change
            if signals.save or ends or preempted or (validated and not worker.manages_checkpoints):
                self.finish_upload(waits=True)
                can_go_on = worker.manages_checkpoints and not (self.folder.is_local or ends or preempted)
                with self.time.spent_on("saving"):
                    self.save(in_background=can_go_on)
        return stopped

    def build_stepper(self) -> None:
        self.stepper = Stepper(self.task, self.state, self.worker)
        self.was_trained = {parameter: parameter.requires_grad for parameter in self.state.model.parameters()}

    def adapt_model(self) -> None:
        self.worker.mark(f"preparing step {self.progress.step + 1}")
        seed_generators(self.job.seed, Purpose.ADAPT, self.progress.step, device=self.worker.device)
        self.follow_parameters(self.task.training.adapt(self.state.model, self.progress.step))

    def follow_parameters(self, moved: MovedRows | None = None) -> None:
        """Those that have been frozen, unfrozen or replaced."""
        is_replaced = list(map(id, self.was_trained)) != list(map(id, self.state.model.parameters()))
        if is_replaced or any(parameter.requires_grad != was for parameter, was in self.was_trained.items()):
            del self.stepper  # its DDP hooks must leave the parameters that stay
            if isinstance(moved, MovedRows):
                move_rows(self.state.optimizer, moved)
            self.state.rebuild_optimizer()
            if is_replaced:
                self.state.restart_average()
            self.build_stepper()

    def call_own(self, hook: str, step: int, losses: dict[str, float] | None = None) -> None:
        state, worker, last = self.state, self.worker, self.progress.last
        if not state.callbacks.have(hook):
            return
        worker.mark(f"calling {hook} of train.callbacks at step {step}")
        seed_generators(self.job.seed, Purpose.CALLBACK, step, HOOKS.index(hook), device=worker.device)
        scores = dict(losses or {}), dict(last.metrics if last else {})
        run = Run(self.job, state.model, state.optimizer, step, self.plan.total_steps, worker.rank == 0, *scores)
        stoppers = worker.gather(state.callbacks.call(hook, run))  # one worker may know what the others do not
        if hook != "on_end":
            self.progress.stopped_by = self.progress.stopped_by or next(filter(None, stoppers), None)
        if self.logger and (hook != "on_start" or step == 0):  # so that the history is an unbroken run's
            self.logger.add_own(run)

    def follow_callbacks(self) -> None:
        if self.job.train.callbacks:
            self.follow_parameters()
            self.stepper.reset_modes()

    def step(self, batches: Iterator[Batch]) -> Signals:
        for callback in self.callbacks:
            callback.before_step(self.progress.step, self.worker)
        self.adapt_model()
        progress, started = self.progress, time.perf_counter()
        lr, signals = self.state.apply_schedule(), self.decide() if self.worker.rank == 0 else Signals()
        # Only here: validation is in full float32, and its images of many sizes would each be timed anew.
        with training_kernels(self.worker.device, self.job.train.exact):
            outcome = self.stepper.take(batches, signals, partial(self.call_own, "before_update", progress.step + 1))
        if outcome.applied:
            self.state.update_average()
            progress.updates += 1
            progress.faults_in_a_row = 0
            progress.interval_losses.add(with_losses({"gradient_norm": outcome.gradient_norm}, outcome.losses))
            progress.epoch_losses.add(outcome.losses)
            progress.recent_losses = [*progress.recent_losses, outcome.losses][-WINDOW_STEPS:]
        elif outcome.faulty_micro_batches:
            self.count_fault(outcome.faulty_micro_batches)
        progress.step += 1
        self.call_own("after_step", progress.step, outcome.losses)
        self.follow_callbacks()
        ends_interval = progress.step % self.job.run.log_every == 0 or self.took_last_step
        means = progress.interval_losses.take() if ends_interval else None
        for callback in self.callbacks:
            callback.after_step(outcome, lr, time.perf_counter() - started, means)
        if progress.step % self.plan.steps_per_epoch == 0:
            self.end_epoch()
        is_last = self.took_last_step or progress.stopped_by is not None
        progress.validation_due = progress.step % self.plan.steps_between_validations == 0 or is_last
        return outcome.signals

    def decide(self) -> Signals:
        now, every, step = time.monotonic(), self.job.run.checkpoint_every, self.progress.step + 1
        is_free = self.upload is None
        save = step % every == 0 if isinstance(every, int) else is_free and now - self.saved_at >= seconds(every)
        ask = is_free and now - self.asked_at >= _PREEMPTION_POLL_SECONDS
        if ask:
            self.asked_at = now
        return Signals(save, self.worker.should_stop(), ask)

    def count_fault(self, micro_batches: list[int]) -> None:
        step, names = self.progress.step, self.task.data.training_samples().names
        suspects = [names[index] for number in micro_batches for index in self.plan.indices(step, number)]
        fault = f"a non-finite loss or gradient at step {step + 1}, from among {name_some(suspects, 8)}"
        self.progress.faults_in_a_row += 1
        if self.progress.faults_in_a_row >= min(MAX_FAULTS_IN_A_ROW, self.plan.total_steps):
            raise RunError(
                f"{self.progress.faults_in_a_row} steps in a row were skipped, the last for {fault}. "
                f"Check those samples, lower optimizer.lr, or set train.precision=fp32{_ANEW}"
            )
        self.worker.emit(Notice(f"Skipped {fault}."))

    def end_epoch(self) -> None:
        totals, self.state.epoch_totals = gather_totals(self.state.epoch_totals, self.worker), {}
        losses = self.progress.epoch_losses.take()
        if self.logger and totals:
            metrics = self.task.training.summarise(totals).metrics
            self.logger.history.add(self.progress.step, "train_epoch", with_losses(metrics, losses))

    def validate(self) -> bool:
        """Returns False if a request to stop cut it short."""
        progress, headline, patience = self.progress, self.task.training.headline, self.job.train.early_stopping
        result = validate(self.task, self.state.scored_model, self.worker)
        start_training_mode(self.state.model)
        if result is None or not self.bring_best_up_to_date(result):
            return False
        summary, progress.validation_due = result.summary, False
        progress.last = Scores(step=progress.step, metrics=summary.metrics)
        score = summary.metrics[headline.name]
        if math.isfinite(score) and headline.beats(score, progress.best_score):
            progress.best_score, progress.validations_since_best = score, 0
        else:
            progress.validations_since_best += 1
        if hasattr(self.job.schedule, "monitor"):
            progress.monitored.append(monitored_score(self.plan, headline, summary.metrics))
        if self.logger:  # before a callback can change the weights that were scored
            self.logger.best.offer(self.state.scored_model, progress.step, result)
        self.call_own("after_validation", progress.step)
        progress.stopped_early = bool(progress.stopped_by or (patience and progress.validations_since_best >= patience))
        if self.finished:
            self.call_own("on_end", progress.step)
        self.follow_callbacks()
        for callback in self.callbacks:
            callback.after_validation(result)
        return True

    def bring_best_up_to_date(self, newest: Validation) -> bool:
        """After labels have been corrected, a score from the old ones must not stand against the new."""
        progress, best = self.progress, self.logger.best if self.logger else None
        stale = self.worker.from_rank_zero(best.to_score_again(newest) if best else None)
        has_changed = progress.validated_data not in (None, checksum(newest.checksums))
        if stale:
            model = self.task.training.build_model(first_start=False)
            model.load_state_dict(stale.tensors)
            if (again := validate(self.task, model.to(self.worker.device), self.worker)) is None:
                return False
            name = self.task.training.headline.name
            has_changed |= not is_same_score(stale.scores.metrics.get(name, math.nan), again.summary.metrics[name])
            if best:
                best.scored_again(stale, again)
        if has_changed:  # early stopping compares with it too
            progress.best_score = self.worker.from_rank_zero(best.score if best else None)
        progress.validated_data = checksum(newest.checksums)
        return True

    def save(self, in_background: bool) -> None:
        totals = gather_totals(self.state.epoch_totals, self.worker)
        name = self.worker.from_rank_zero(new_checkpoint_name(self.progress.step))
        self.worker.mark(f"saving step {self.progress.step}")
        if overflowed := self.state.overflowed():
            problem = f"The weights overflowed by step {self.progress.step} ({name_some(overflowed, 3)})"
            raise RunError(f"{problem}, and are not saved; lower optimizer.lr{_ANEW}")
        report = partial(self.worker.report, self.reported_metrics(), name)
        store = self.prepare_files(self.logger, totals, report) if self.logger else partial(report, None)
        announce = partial(self.announce, Saved(self.progress.step, self.progress.steps_done))
        if in_background:
            self.upload = Background(store, announce)
        else:
            store()
            announce()

    def prepare_files(self, logger: RunLogger, totals: Totals, report: Callable[[Path], None]) -> Callable[[], None]:
        """Copies all that a save writes. What it returns writes that, and touches nothing that a step changes."""
        folder, history, weights = self.folder, logger.history.take_files(), logger.last_weights()
        snapshot, status, timing = self.state.snapshot(totals), logger.status("running"), self.time.so_far
        prunes = self.worker.manages_checkpoints and not self.progress.faults_in_a_row

        def store() -> None:
            for file, content in history.items():
                folder.write(file, content)
            write_weights(folder, "last", weights)
            with scratch_folder() as staging:
                write_checkpoint(snapshot, staging)
                report(staging)
            write_timing(folder, timing)
            record_progress(folder, status)
            if prunes:
                prune_checkpoints(folder, self.job.run.keep_checkpoints)

        return store

    def finish_upload(self, waits: bool) -> None:
        if (upload := self.upload) and (waits or upload.has_ended):
            self.worker.mark("uploading a checkpoint" if self.worker.rank == 0 else None)
            self.upload = None
            with self.time.spent_on("saving"):
                upload.finish()

    def announce(self, saved: Saved) -> None:
        self.saved_at = time.monotonic()
        self.worker.emit(saved)

    def reported_metrics(self) -> dict[str, float]:
        last = self.progress.last
        return {**(last.metrics if last and last.step == self.progress.step else {}), "step": self.progress.step}

    def record(self, state: State) -> None:
        if self.logger:
            self.logger.history.flush()
            write_timing(self.folder, self.time.so_far)
            self.logger.write_status(state)
