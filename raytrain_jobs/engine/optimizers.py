"""Builds the optimiser, and moves its state in and out of checkpoints by parameter name."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from raytrain_jobs.config.optimization import OptimizerSection, Sgd
from raytrain_jobs.errors import InputError


def build_optimizer(config: OptimizerSection, groups: dict[str, Iterable[nn.Parameter]]) -> Optimizer:
    trained = {name: [p for p in parameters if p.requires_grad] for name, parameters in groups.items()}
    param_groups = [
        {"params": parameters, "lr_ratio": config.group_lr.get(name, config.lr) / config.lr}
        for name, parameters in trained.items()
        if parameters
    ]
    if not param_groups:
        raise InputError("The model has no parameter to train; leave at least one with requires_grad.")
    if isinstance(config, Sgd):
        nesterov = config.nesterov and config.momentum > 0
        # Not fused: that kernel fails when only some parameters have momentum, as after a model has grown.
        return torch.optim.SGD(
            param_groups, config.lr, config.momentum, weight_decay=config.weight_decay, nesterov=nesterov
        )
    betas = (config.betas[0], config.betas[1])
    if config.name == "radam":
        return torch.optim.RAdam(param_groups, config.lr, betas, config.eps, config.weight_decay)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    return kind(param_groups, config.lr, betas, config.eps, config.weight_decay, fused=True)


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_ratio"]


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
