"""Applies `model.norm` and `model.freeze_backbone` to a model."""

from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raytrain_jobs.vision.config import BackboneSection


def prepare_for_training(model: nn.Module, body: nn.Module, config: BackboneSection) -> nn.Module:
    if config.freeze_backbone:
        body.requires_grad_(False)
    if config.norm == "sync":
        return convert_sync_batchnorm(model).to(memory_format=torch.channels_last)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            if config.norm == "frozen":
                layer.requires_grad_(False)
            layer.register_forward_pre_hook(_spare_single_values)
            layer.register_forward_hook(_restore_mode)
        elif isinstance(layer, nn.GroupNorm):
            layer.register_forward_pre_hook(_in_float32)
    return model.to(memory_format=torch.channels_last)


def _spare_single_values(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """One pooled image has no variance, so such a layer uses its running statistics."""
    layer.was_training = layer.training
    layer.training = layer.training and inputs[0].numel() > layer.num_features


def _restore_mode(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    layer.training = layer.was_training


def _in_float32(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Autocast does this on a GPU. On a CPU, group norm takes four times as long in bf16."""
    if inputs and getattr(inputs[0], "dtype", None) == torch.bfloat16 and torch.is_autocast_enabled("cpu"):
        return (inputs[0].float(), *inputs[1:])
    return inputs
