"""Everything that a checkpoint holds: model, optimiser, scaler, moving average and progress."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from raytrain_jobs.engine.optimizers import build_optimizer, load_optimizer_tensors, optimizer_tensors
from raytrain_jobs.engine.own_callbacks import OwnCallbacks
from raytrain_jobs.engine.own_optimizer import (
    carry_own_state,
    changed_settings,
    group_settings,
    load_own_state,
    own_state,
    with_settings,
)
from raytrain_jobs.engine.sampling import Plan, same_draws
from raytrain_jobs.engine.schedules import Schedule
from raytrain_jobs.engine.task import TaskParts, Totals
from raytrain_jobs.storage.own_state import pack, unpack
from raytrain_jobs.storage.records import Scores
from raytrain_jobs.storage.weights import Snapshot


class Means(BaseModel):
    sums: dict[str, float] = Field(default_factory=dict)
    count: int = 0
    absent: dict[str, int] = Field(default_factory=dict)
    """For how many of the steps each name had no value, as when `train.changes` turns a loss term on."""

    def add(self, values: Mapping[str, float]) -> None:
        self.absent |= {name: self.count for name in values if name not in self.sums}
        self.absent |= {name: self.absent.get(name, 0) + 1 for name in self.sums if name not in values}
        self.sums |= {name: self.sums.get(name, 0.0) + value for name, value in values.items()}
        self.count += 1

    def take(self) -> dict[str, float]:
        means = {name: total / (self.count - self.absent.get(name, 0)) for name, total in self.sums.items()}
        self.sums, self.count, self.absent = {}, 0, {}
        return means


class Progress(BaseModel):
    """The same on every worker."""

    step: int = 0
    updates: int = 0
    """Steps that were not skipped."""
    faults_in_a_row: int = 0
    recent_losses: list[dict[str, float]] = Field(default_factory=list)
    interval_losses: Means = Field(default_factory=Means)
    epoch_losses: Means = Field(default_factory=Means)
    validation_due: bool = False
    last: Scores | None = None
    best_score: float | None = None
    validated_data: int | None = None
    """A checksum of the samples that `best_score` is from."""
    validations_since_best: int = 0
    stopped_early: bool = False
    stopped_by: str | None = None
    """The callback that has asked for it."""
    monitored: list[float] = Field(default_factory=list)
    """The score of each validation, for a schedule that looks for plateaus."""

    @property
    def steps_done(self) -> int:
        """Without a step that has yet to be validated."""
        return self.step - self.validation_due


class TrainState:
    """All that a checkpoint restores: model, EMA weights, optimiser, gradient scaler, callbacks and progress."""

    def __init__(self, task: TaskParts, plan: Plan, model: nn.Module, device: torch.device) -> None:
        self._task, self._plan, self._device = task, plan, device
        self._has_own_optimizer = task.job.optimizer.name == "custom"
        self.model = model.to(device)
        self._infinite_as_built = {name for name, value in model.state_dict().items() if not value.isfinite().all()}
        """Such as an attention mask."""
        self.restart_average()
        self._build_optimizer()
        with same_draws(task.job.seed):
            self.callbacks = OwnCallbacks(task.job)
        self.scaler = torch.amp.GradScaler(device.type, enabled=task.job.train.precision == "fp16")
        self.progress = Progress()
        self.epoch_totals: Totals = {}
        """This worker's part of the streaming training metrics."""
        self.is_tally_checked = False

    @property
    def scored_model(self) -> nn.Module:
        return self.model if self.average is None else self.average

    def _build_optimizer(self) -> None:
        training = self._task.training
        with same_draws(self._task.job.seed):
            self.optimizer = build_optimizer(self._task.job, training.parameter_groups(self.model))
        self.schedule = Schedule(self._plan, self.optimizer, training.headline)
        self._as_built = group_settings(self.optimizer)

    def rebuild_optimizer(self) -> None:
        """For the parameters that are trained now. Those that stayed keep their state."""
        old, changed = self.optimizer, changed_settings(self.optimizer.param_groups, self._as_built)
        self._build_optimizer()
        if self._has_own_optimizer:
            carry_own_state(old, self.optimizer)
        else:
            self.optimizer.state.update({p: old.state[p] for p in self.model.parameters() if p in old.state})
        if self._has_own_optimizer or self._task.job.train.callbacks:  # either may change a group's settings
            pairs = zip(old.param_groups, changed, strict=True)
            of = {key: settings for group, settings in pairs for key in (group["group"], *group["params"])}
            for group in self.optimizer.param_groups:
                group.update(copy.deepcopy(next((of[k] for k in (*group["params"], group["group"]) if k in of), {})))

    def apply_schedule(self) -> float:
        return self.schedule.apply(self.progress.step, self.progress.monitored)

    def pack_own(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The state of the user's optimiser and callbacks."""
        states, tensors = self.callbacks.states(), dict[str, Tensor]()
        if self._has_own_optimizer:
            states["optimizer.factory"] = own_state(self.optimizer, self._as_built)
        elif self._task.job.train.callbacks:
            states["optimizer"] = changed_settings(self.optimizer.param_groups, self._as_built)
        return {key: pack(state, tensors, f"For {key}, state_dict()") for key, state in states.items()}, tensors

    def restart_average(self) -> None:
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval() if self._task.job.train.ema else None
        self._further_names = {
            name
            for named in (self.model.named_parameters, self.model.named_buffers)
            for name in dict(named(remove_duplicate=False)).keys() - dict(named()).keys()
        }

    def update_average(self) -> None:
        if self.average is None or (most := self._task.job.train.ema) is None:
            return
        # A short memory at first, so that the random start is soon forgotten.
        decay = min(most, (1 + self.progress.updates) / (10 + self.progress.updates))
        current = self.model.state_dict()
        for name, averaged in self.average.state_dict().items():
            if name in self._further_names:  # tied weights move once
                continue
            if not averaged.is_floating_point():
                averaged.copy_(current[name])
            elif name in self._infinite_as_built:  # between two infinities lies NaN
                moved = averaged.lerp(current[name], 1 - decay)
                averaged.copy_(moved.where(moved.isfinite(), current[name]))
            else:
                averaged.lerp_(current[name], 1 - decay)

    def overflowed(self) -> list[str]:
        """The tensors that training has made infinite or NaN."""
        trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        odd = {name: value for name, value in self.model.state_dict().items() if not value.isfinite().all()}
        return [n for n in odd if n not in self._infinite_as_built or (n in trained and odd[n].isnan().any())]

    def snapshot(self, epoch_totals: Totals) -> Snapshot:
        own_values, own_tensors = self.pack_own()
        parts = {
            "model": self.model.state_dict(),
            "average": {} if self.average is None else self.average.state_dict(),
            "optimizer": {} if self._has_own_optimizer else optimizer_tensors(self.optimizer, self.model),
            "own": own_tensors,
            "totals": epoch_totals,
        }
        tensors = {f"{part}/{name}": value for part, named in parts.items() for name, value in named.items()}
        values = {"progress": self.progress.model_dump(), "scaler": self.scaler.state_dict()}
        frozen = [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad]
        return Snapshot(portable(tensors), values | {"frozen": frozen, "own": own_values})

    def restore(self, snapshot: Snapshot, with_totals: bool) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            named = snapshot.tensors.items()
            return {name.removeprefix(prefix): value for name, value in named if name.startswith(prefix)}

        self.model.load_state_dict(part("model/"))
        if "frozen" in snapshot.values:  # release 0.1 did not say
            frozen = set(snapshot.values["frozen"])
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(name not in frozen)
        self.rebuild_optimizer()
        self.restart_average()
        load_optimizer_tensors(self.optimizer, self.model, part("optimizer/"))
        own = {key: unpack(packed, part("own/")) for key, packed in snapshot.values.get("own", {}).items()}
        if self._has_own_optimizer:
            load_own_state(self.optimizer, own["optimizer.factory"])
        elif "optimizer" in own:
            self.optimizer.param_groups[:] = with_settings(self.optimizer.param_groups, own["optimizer"])
        self.callbacks.load_states(own)
        if self.average is not None:
            self.average.load_state_dict(part("average/"))
        self.scaler.load_state_dict(snapshot.values["scaler"])
        self.progress = Progress.model_validate(snapshot.values["progress"])
        if with_totals:
            self.epoch_totals = {name: value.to(self._device) for name, value in part("totals/").items()}


def portable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Plain copies on the CPU, as safetensors needs them."""
    plain = torch.contiguous_format
    return {name: value.detach().to("cpu", memory_format=plain, copy=True) for name, value in tensors.items()}
