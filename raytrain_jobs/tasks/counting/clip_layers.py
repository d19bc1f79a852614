"""The layers of CLIP-EBC: residual blocks, logits by likeness to text, and visual prompt tuning (VPT)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from raytrain_jobs.errors import InputError
from raytrain_jobs.models.backbones import PlainViT
from raytrain_jobs.tasks.counting.config import CountModelConfig


def start_as_kaiming(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module


def residual_block(width: int, is_bottleneck: bool) -> nn.Module:
    """Every convolution in it is `width` wide."""
    if is_bottleneck and width % Bottleneck.expansion == 0:
        return start_as_kaiming(Bottleneck(width, width // Bottleneck.expansion, base_width=64 * Bottleneck.expansion))
    return start_as_kaiming(BasicBlock(width, width))


def undilate(resnet: nn.Module) -> None:
    """timm dilates the stages whose stride it removes, and CLIP-EBC does not."""
    for layer in resnet.modules():
        if isinstance(layer, nn.Conv2d) and layer.dilation != (1, 1):
            layer.padding, layer.dilation = tuple(side // 2 for side in layer.kernel_size), (1, 1)


class TextLogits(nn.Module):
    """[B, channels, h, w] to [B, prompts, h, w]: the scaled cosine between each block and each prompt."""

    text: Tensor
    """[prompts, width], each of length 1. It is saved with the weights, so that predicting needs no text encoder."""

    def __init__(self, channels: int, prompts: int, width: int) -> None:
        super().__init__()
        self.projection = start_as_kaiming(nn.Conv2d(channels, width, 1))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.register_buffer("text", torch.zeros(prompts, width))

    def forward(self, features: Tensor) -> Tensor:
        directions = F.normalize(self.projection(features), dim=1)
        return self.logit_scale.exp() * F.conv2d(directions, self.text[..., None, None])


class VisualPrompts(nn.Module):
    """Learned tokens between a ViT's class token and its patches.

    They join through hooks, so that they stay out of the backbone, whose weights keep their names and can be frozen.
    """

    def __init__(self, body: nn.Module, config: CountModelConfig) -> None:
        super().__init__()
        # Other ViTs place their tokens by rotations or biases, which have no entry for a prompt.
        if not isinstance(body, PlainViT) or not isinstance(vit := body.features["model"], VisionTransformer):
            problem = f"model.prompt_tokens is {config.prompt_tokens}, but {config.backbone} cannot take prompts"
            raise InputError(f"{problem}; remove it, or use a ViT such as vit_base_patch16_224 or DINOv2.")
        blocks = list(vit.blocks)
        spans = [(block, block) for block in blocks] if config.deep_prompts else [(blocks[0], blocks[-1])]
        self._start, bound = vit.num_prefix_tokens, math.sqrt(6 / (3 * body.patch + body.channels))
        self.tokens = nn.Parameter(torch.empty(len(spans), config.prompt_tokens, body.channels).uniform_(-bound, bound))
        for number, (first, last) in enumerate(spans):
            first.register_forward_pre_hook(partial(self._insert, number))
            last.register_forward_hook(self._drop)

    def _insert(self, number: int, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        tokens, *rest = inputs
        prompts = self.tokens[number].to(tokens.dtype).expand(tokens.shape[0], -1, -1)
        return torch.cat([tokens[:, : self._start], prompts, tokens[:, self._start :]], dim=1), *rest

    def _drop(self, block: nn.Module, inputs: tuple[Any, ...], tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, : self._start], tokens[:, self._start + self.tokens.shape[1] :]], dim=1)
