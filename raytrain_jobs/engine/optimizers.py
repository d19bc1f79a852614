"""The optimiser, its state by parameter name, and the learning-rate schedule."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from raytrain_jobs.config import job as kinds
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.engine.task import MovedRows
from raytrain_jobs.errors import InputError
from raytrain_jobs.models.blocks import ParametersByBlock


def build_optimizer(config: kinds.OptimizerSection, groups: dict[str, Iterable[nn.Parameter]]) -> Optimizer:
    by_rate = [part for name, group in groups.items() for part in _torch_groups(config, name, group) if part["params"]]
    if not by_rate:
        raise InputError("The model has no parameter to train; leave at least one with requires_grad.")
    if isinstance(config, kinds.Sgd):
        nesterov = config.nesterov and config.momentum > 0
        # Not fused: that kernel fails when only some parameters have momentum, as after a model has grown.
        return torch.optim.SGD(by_rate, config.lr, config.momentum, weight_decay=config.weight_decay, nesterov=nesterov)
    betas = (config.betas[0], config.betas[1])
    if config.name == "radam":
        return torch.optim.RAdam(by_rate, config.lr, betas, config.eps, config.weight_decay)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    return kind(by_rate, config.lr, betas, config.eps, config.weight_decay, fused=True)


def _torch_groups(config: kinds.OptimizerSection, name: str, group: Iterable[nn.Parameter]) -> Iterator[dict[str, Any]]:
    """A named group is one, unless its blocks differ in their rate or its parameters in their weight decay."""
    ratio = config.group_lr.get(name, config.lr) / config.lr
    blocks = group.blocks if isinstance(group, ParametersByBlock) else [list(group)]
    for later_blocks, block in zip(reversed(range(len(blocks))), blocks, strict=True):
        trained = [parameter for parameter in block if parameter.requires_grad]
        rate = {"group": name, "lr_ratio": ratio * (config.layer_decay or 1) ** later_blocks}
        if config.decay_norms_and_biases:
            yield rate | {"params": trained}
        else:
            yield rate | {"params": [parameter for parameter in trained if parameter.ndim > 1]}
            yield rate | {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0}


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_ratio"] * group.get("rate_factor", 1.0)


def set_rate_factors(optimizer: Optimizer, factors: Mapping[str, float]) -> None:
    """See `Job.rate_factors`."""
    for group in optimizer.param_groups:
        group["rate_factor"] = factors.get(group["group"], 1.0)


def move_rows(optimizer: Optimizer, moved: MovedRows) -> None:
    """Gives the new parameters the state of the old, row by row. Step counts stay as they are."""
    for old, new in moved.successors.items():
        sources = moved.sources.to(new.device)
        for slot, value in optimizer.state.pop(old, {}).items():
            if isinstance(value, Tensor) and value.shape == old.shape:
                value = torch.cat([value, torch.zeros_like(value[:1])])[sources]
            optimizer.state[new][slot] = value


def optimized_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_tensors(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}/{slot}": value
        for name, parameter in model.named_parameters()
        for slot, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def load_optimizer_tensors(optimizer: Optimizer, model: nn.Module, tensors: dict[str, Tensor]) -> None:
    parameters = dict(model.named_parameters())
    for key, value in tensors.items():
        name, _, slot = key.rpartition("/")
        parameter = parameters[name]
        if slot == "step":
            restored = value.to(parameter.device if optimizer.defaults.get("fused") else "cpu", copy=True)
        else:  # fused kernels need the parameter's memory layout
            restored = torch.empty_like(parameter, requires_grad=False).copy_(value)
        optimizer.state[parameter][slot] = restored


def learning_rate(plan: Plan, step: int) -> float:
    """The rate of update `step`, counted from 0. It follows from the step alone, so there is no state to save."""
    schedule = plan.job.schedule
    unit = plan.steps_per_epoch if schedule.unit == "epoch" else 1
    return scheduled_rate(schedule, plan.job.optimizer.lr, step // unit, math.ceil(plan.total_steps / unit))


def scheduled_rate(schedule: kinds.ScheduleSection, lr: float, time: int, total: int) -> float:
    if time < schedule.warmup:
        target = scheduled_rate(schedule, lr, schedule.warmup, total)
        return schedule.warmup_lr + (target - schedule.warmup_lr) * time / schedule.warmup
    elapsed, span = time - schedule.warmup, max(1, total - schedule.warmup)
    match schedule:
        case kinds.Constant():
            return lr
        case kinds.Step():
            return lr * schedule.gamma ** (time // schedule.every)
        case kinds.MultiStep():
            return lr * schedule.gamma ** sum(time >= milestone for milestone in schedule.milestones)
        case kinds.Exponential():
            return lr * schedule.gamma ** (elapsed / (schedule.every or span))
        case kinds.Poly():
            height = max(0.0, 1 - elapsed / span) ** schedule.power
        case kinds.Cosine():
            height = _half_cosine(min(1.0, elapsed / span))
        case kinds.CosineRestarts():
            period = schedule.period
            while schedule.period_factor > 1 and elapsed >= period:
                elapsed, period = elapsed - period, period * schedule.period_factor
            height = _half_cosine(elapsed % period / period)
    return schedule.min_lr + (lr - schedule.min_lr) * height


def _half_cosine(position: float) -> float:
    return (1 + math.cos(math.pi * position)) / 2
