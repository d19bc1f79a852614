"""One update: gradient accumulation over micro-batches, one gradient sync, one small all-reduce and one host sync."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from raytrain_jobs.engine.evaluation import add_totals, require_sums
from raytrain_jobs.engine.gradient_sync import DdpSync, OrderedSync
from raytrain_jobs.engine.kernels import determinism, lacks_determinism
from raytrain_jobs.engine.loading import loader_processes, uses_streams
from raytrain_jobs.engine.optimizers import optimized_parameters
from raytrain_jobs.engine.sampling import Purpose, seed_generators, share
from raytrain_jobs.engine.state import TrainState
from raytrain_jobs.engine.task import Batch, StepResult, TaskParts, Totals
from raytrain_jobs.engine.timing import Stopwatch
from raytrain_jobs.engine.transfers import constant
from raytrain_jobs.engine.worker import AUTOCAST_TYPES, Worker
from raytrain_jobs.errors import InputError


def start_training_mode(model: nn.Module) -> None:
    """`model.train()`, except that a norm layer whose parameters are frozen keeps its statistics too."""
    model.train()
    for layer in model.modules():
        if isinstance(layer, _NormBase) and layer.affine and not layer.weight.requires_grad:
            layer.eval()


class RunningStatistics:
    """Batch norm's. Every micro-batch starts from the step's statistics; the mean of their results is the update."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        norms = (layer for layer in model.modules() if isinstance(layer, _NormBase))
        layers = [layer for layer in norms if layer.training and layer.track_running_stats]
        self._buffers = [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]
        self._counters = [layer.get_buffer("num_batches_tracked") for layer in layers]
        self._none = torch.zeros(0, device=device)
        self._start = self._flat()
        self._start_counts = [counter.clone() for counter in self._counters]

    def take(self) -> Tensor:
        """The statistics as one micro-batch left them. The model gets the step's own back."""
        moved = self._flat()
        self._write()
        return moved

    def commit(self, mean: Tensor) -> None:
        self._start = mean
        if self._counters:
            torch._foreach_add_(self._start_counts, 1)
        self._write()

    def _flat(self) -> Tensor:
        return torch.cat([self._none, *self._buffers])

    def _write(self) -> None:
        if self._buffers:
            torch._foreach_copy_(self._buffers, self._start.split([len(buffer) for buffer in self._buffers]))
            torch._foreach_copy_(self._counters, self._start_counts)


class Signals(NamedTuple):
    """Rank 0's decisions. They travel with the losses, so all workers act on them at the same step."""

    save: bool = False
    stop: bool = False
    ask_about_preemption: bool = False


@dataclass(frozen=True)
class StepOutcome:
    losses: dict[str, float]
    """Means over all micro-batches."""
    gradient_norm: float
    applied: bool
    faulty_micro_batches: list[int]
    """Empty unless the step was skipped for more than an overflow of the fp16 scaler."""
    signals: Signals
    pictures: dict[str, Tensor]
    data_seconds: float
    sync_seconds: float
    """What the gradient sync takes beyond the backward pass, with the wait for slower workers."""


class _Objective(nn.Module):
    """The task's step as one module, so that DDP sees a single forward pass however the model is called."""

    def __init__(self, task: TaskParts, model: nn.Module, any_parameter: nn.Parameter) -> None:
        super().__init__()
        self.task, self.anchor = task, [any_parameter]
        self.model = torch.compile(model) if task.job.train.compile else model
        self.result: StepResult

    def forward(self, batches: Iterator[Batch]) -> Tensor:
        # In an iterator, since DDP would copy the batch's containers and move `meta` to the device.
        self.result = self.task.training.step(self.model, next(batches))
        if not isinstance(self.result, StepResult) or self.result.loss is None:
            raise InputError("The task's step gives no loss; return StepResult(output, loss).")
        loss = self.result.loss if self.result.reg_loss is None else self.result.loss + self.result.reg_loss
        # A micro-batch that used no parameter must still join the gradient sync.
        return loss if loss.requires_grad else loss + 0 * self.anchor[0].sum()


class Stepper:
    """Bound to the model's present parameters: build another when they are replaced."""

    def __init__(self, task: TaskParts, state: TrainState, worker: Worker) -> None:
        self._task, self._state, self._worker, self._job = task, state, worker, task.job
        start_training_mode(state.model)
        self._parameters = optimized_parameters(state.optimizer)
        self._objective = _Objective(task, state.model, self._parameters[-1])
        kind = OrderedSync if self._job.train.exact else DdpSync
        self._sync = kind(self._objective, self._parameters, worker, self._job.micro_batches)
        self._statistics = RunningStatistics(state.model, worker.device)
        self._mine = share(self._job.micro_batches, worker.rank, worker.world_size)
        self._is_strict = self._job.train.exact and worker.device.type == "cuda"
        on_device = uses_streams(worker.device, loader_processes(self._job, worker.device, worker.cpus))
        self._data_watch, self._sync_watch = Stopwatch("data", on_device), Stopwatch("gradient sync", on_device)

    def reset_modes(self) -> None:
        """After the user's code has had the model. A checkpoint does not hold the modes that it may have set."""
        start_training_mode(self._state.model)
        self._statistics = RunningStatistics(self._state.model, self._worker.device)

    def take(
        self,
        batches: Iterator[Batch],
        signals: Signals,
        before_update: Callable[[dict[str, float]], None] = lambda losses: None,
    ) -> StepOutcome:
        """`batches` are on the device, and the optimiser has this step's rates."""
        state, count = self._state, self._job.micro_batches
        totals: Totals = {}
        for number in self._mine:
            self._worker.mark(f"loading the data of step {state.progress.step + 1}")
            with self._data_watch.running():
                batch = next(batches)
            result = self._strictly(batch, number) if self._is_strict else self._forward_and_backward(batch, number)
            with torch.no_grad():
                totals = add_totals(totals, tallied := self._task.training.tally(result.output, batch))
                self._sync.add(self._small_vector(result, number, signals))

        self._worker.mark(None)
        with self._sync_watch.running() if self._worker.world_size > 1 else nullcontext():
            summed = self._sync.finish()
        self._worker.mark(f"updating the weights at step {state.progress.step + 1}")
        state.scaler.unscale_(state.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        names = sorted(result.named_losses())
        head = len(names) + len(signals) + count
        gradient_norm, *read = torch.cat([norm.view(1), summed[:head]]).tolist()
        losses = {name: total / count for name, total in zip(names, read, strict=False)}
        faulty = [number for number, flag in enumerate(read[-count:]) if flag]

        applied = not faulty and math.isfinite(gradient_norm)
        if applied:
            self._clip(norm)
            before_update(losses)
            if self._job.optimizer.name == "custom":  # it may draw, and must draw the same on every worker
                seed_generators(self._job.seed, Purpose.UPDATE, state.progress.step, device=self._worker.device)
            state.optimizer.step()  # not through the scaler, which would ask the device again whether all is finite
            self._statistics.commit(summed[head:] / count)
            state.epoch_totals = add_totals(state.epoch_totals, totals)
        elif not faulty and state.scaler.get_scale() <= 1:  # no scaler, or none that could be to blame
            faulty = list(range(count))
        state.scaler.update()
        state.optimizer.zero_grad()
        if applied and not state.is_tally_checked:
            require_sums(self._task, state.model, tallied)
            state.pack_own()  # a state that cannot be saved is refused now, and not at the first checkpoint
            state.is_tally_checked = True
        agreed = Signals(*map(bool, read[len(names) : -count]))
        seconds = self._data_watch.take(), self._sync_watch.take()
        return StepOutcome(losses, gradient_norm, applied, faulty, agreed, result.image_stats, *seconds)

    def _strictly(self, batch: Batch, number: int) -> StepResult:
        """Attention takes its deterministic kernels only where torch may raise for an operation that has none."""
        untouched = copy.copy(batch)
        try:
            with determinism(warn_only=False):
                return self._forward_and_backward(batch, number)
        except RuntimeError as error:
            if not lacks_determinism(error):
                raise
        # Again, and from now on, with only a warning. Exact mode keeps earlier micro-batches' gradients elsewhere.
        self._is_strict = False
        self._state.optimizer.zero_grad()
        self._statistics.take()
        if isinstance(batch, dict):  # `tally` gets this very dict, with what the step adds to it
            batch.update(untouched)
            return self._forward_and_backward(batch, number)
        return self._forward_and_backward(untouched, number)

    def _forward_and_backward(self, batch: Batch, number: int) -> StepResult:
        device, step = self._worker.device, self._state.progress.step
        self._worker.mark(f"computing step {step + 1}")
        seed_generators(self._job.seed, Purpose.FORWARD, step, number, device=device)
        dtype, is_last = AUTOCAST_TYPES[self._job.train.precision], number == self._mine[-1]
        with self._sync.micro_batch(is_last):
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = self._sync.module(iter([batch]))
            if is_last:
                self._worker.mark(None)  # DDP waits for the others inside the backward pass
            # The first layer's gradient is the last to be computed. What follows it is DDP's all-reduce.
            syncs = is_last and self._sync.module is not self._objective
            with self._sync_watch.started_by_gradient(self._parameters[0]) if syncs else nullcontext():
                self._state.scaler.scale(loss * self._sync.loss_weight).backward()
        return self._objective.result

    def _small_vector(self, result: StepResult, number: int, signals: Signals) -> Tensor:
        """[named losses, signals, a fault flag a micro-batch, running statistics]"""
        named = result.named_losses()
        losses = torch.stack([named[name].float().reshape(()) for name in sorted(named)])
        statistics = self._statistics.take()
        faults = losses.new_zeros(self._job.micro_batches)
        faults[number] = ~(losses.isfinite().all() & statistics.isfinite().all())
        return torch.cat([losses, constant(signals, losses), faults, statistics])

    def _clip(self, norm: Tensor) -> None:
        train = self._job.train
        if train.clip_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, train.clip_norm, norm)
        if train.clip_value:
            nn.utils.clip_grad_value_(self._parameters, train.clip_value)
