"""The optimiser, and the state of a built-in one by parameter name."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from raytrain_jobs.config import optimization as kinds
from raytrain_jobs.config.job import Job
from raytrain_jobs.engine.own_optimizer import build_own_optimizer
from raytrain_jobs.engine.task import MovedRows
from raytrain_jobs.errors import InputError
from raytrain_jobs.models.blocks import ParametersByBlock


def build_optimizer(job: Job, groups: dict[str, Iterable[nn.Parameter]]) -> Optimizer:
    """Each of its groups has its name under `group`, and its share of the scheduled rate under `lr_ratio`."""
    config = job.optimizer
    by_rate = [part for name, group in groups.items() for part in _torch_groups(config, name, group) if part["params"]]
    if not by_rate:
        raise InputError("The model has no parameter to train; leave at least one with requires_grad.")
    if isinstance(config, kinds.OwnOptimizer):
        return build_own_optimizer(job, by_rate)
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
    ratio = config.group_lr.get(name, config.lr) / config.lr if config.lr else 1.0
    blocks = group.blocks if isinstance(group, ParametersByBlock) else [list(group)]
    for later_blocks, block in zip(reversed(range(len(blocks))), blocks, strict=True):
        trained = [parameter for parameter in block if parameter.requires_grad]
        share = ratio * (config.layer_decay or 1) ** later_blocks
        settings: dict[str, Any] = {"group": name, "lr_ratio": share}
        settings |= {"lr": config.lr * share} if config.lr else {}
        settings |= {"weight_decay": config.weight_decay} if config.weight_decay else {}
        if config.decay_norms_and_biases:
            yield settings | {"params": trained}
        else:
            yield settings | {"params": [one for one in trained if one.ndim > 1]}
            yield settings | {"params": [one for one in trained if one.ndim <= 1], "weight_decay": 0.0}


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
        if isinstance(value, Tensor)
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
