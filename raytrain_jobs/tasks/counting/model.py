"""From images, [B, 3, H, W] in 0..255, to maps by block, [B, channels, ceil(H / r), ceil(W / r)]."""

from abc import ABC, abstractmethod
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.models import backbones
from raytrain_jobs.tasks.counting.clip_layers import (
    TextLogits,
    VisualPrompts,
    residual_block,
    start_as_kaiming,
    undilate,
)
from raytrain_jobs.tasks.counting.config import Bins, CountingJob, CountLossConfig, CountModelConfig
from raytrain_jobs.tasks.counting.losses import Terms, bin_loss, density_loss, zip_loss
from raytrain_jobs.tasks.counting.points import bin_sums

_WIDEST_FEATURES = 512
_CELL = 16  # a backbone's strides beyond this are removed, where it can dilate


class Head(ABC):
    """One of three ways from a block's outputs to its count, with its loss and its starting point.

    `outputs` is [B, channels, h, w]; `density` and `blocks` are [B, 1, h, w].
    """

    channels: int

    def __init__(self, config: CountModelConfig, loss: CountLossConfig) -> None:
        self._config, self._loss, self._bins = config, loss, cast(Bins, config.bins)

    @abstractmethod
    def density(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms: ...

    @abstractmethod
    def first_bias(self, histogram: Tensor) -> Tensor:
        """Outputs that predict the training labels' statistics. Without them, early steps only unlearn a crowd."""

    def _expected_count(self, logits: Tensor) -> Tensor:
        """Over the last bins, as many as there are logits."""
        anchors = torch.tensor(self._config.anchors[-logits.shape[1] :]).to(logits, non_blocking=True)
        return (logits.softmax(dim=1) * anchors.view(1, -1, 1, 1)).sum(dim=1, keepdim=True)

    def _log_frequencies(self, histogram: Tensor) -> Tensor:
        return (bin_sums(histogram, self._bins) + 1).log()


class Regression(Head):
    channels = 1

    def density(self, outputs: Tensor) -> Tensor:
        # Most blocks are empty, so behind ReLU one early step can silence them all for good.
        return F.softplus(outputs)

    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms:
        return density_loss(density, blocks, points, self._config.reduction, self._loss)

    def first_bias(self, histogram: Tensor) -> Tensor:
        return ((histogram * torch.arange(len(histogram))).sum() / histogram.sum()).expm1().log().view(1)


class Classification(Head):
    """CLIP-EBC's blockwise classification: a logit for each bin of counts, [B, bins, h, w]."""

    def __init__(self, config: CountModelConfig, loss: CountLossConfig) -> None:
        super().__init__(config, loss)
        self.channels = len(self._bins)

    def density(self, outputs: Tensor) -> Tensor:
        return self._expected_count(outputs)

    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms:
        count_term, parts = density_loss(density, blocks, points, self._config.reduction, self._loss)
        parts["ce_loss"] = bin_loss(outputs, blocks, self._bins)
        return parts["ce_loss"] + count_term, parts

    def first_bias(self, histogram: Tensor) -> Tensor:
        return self._log_frequencies(histogram).log_softmax(dim=0)


class ZeroInflatedPoisson(Head):
    """Two outputs for (always empty, Poisson), then one for each bin above zero."""

    def __init__(self, config: CountModelConfig, loss: CountLossConfig) -> None:
        super().__init__(config, loss)
        self.channels = len(self._bins) + 1

    def density(self, outputs: Tensor) -> Tensor:
        return outputs[:, :2].softmax(dim=1)[:, 1:] * self._expected_count(outputs[:, 2:])

    def loss(self, outputs: Tensor, density: Tensor, blocks: Tensor, points: list[Tensor]) -> Terms:
        rate = self._expected_count(outputs[:, 2:])
        return zip_loss(outputs[:, :2], outputs[:, 2:], rate, blocks, self._bins, self._loss)

    def first_bias(self, histogram: Tensor) -> Tensor:
        logs = self._log_frequencies(histogram)
        gate = torch.stack([logs[0], logs[1:].logsumexp(dim=0)])
        return torch.cat([gate.log_softmax(dim=0), logs[1:].log_softmax(dim=0)])


def build_head(config: CountModelConfig, loss: CountLossConfig) -> Head:
    kind = {"regression": Regression, "zip": ZeroInflatedPoisson}.get(str(config.head), Classification)
    return kind(config, loss)


class _OwnBackbone(nn.Module):
    """The user's module, from normalised images to features at any stride."""

    def __init__(self, module: nn.Module, reduction: int, bands: int) -> None:
        super().__init__()
        self.features, self._reduction = module, reduction
        with torch.no_grad():
            self.channels = module.eval()(torch.zeros(1, bands, 64, 64)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        return backbones.resize(self.features(images), tuple(side // self._reduction for side in images.shape[-2:]))


class _Pyramid(nn.Module):
    """Projects each of the backbone's stages, and adds them at `zoom` times the resolution of the first."""

    def __init__(self, channels: list[int], width: int, zoom: int) -> None:
        super().__init__()
        self._zoom = zoom
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)

    def forward(self, stages: list[Tensor]) -> Tensor:
        finest, *coarser = (lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True))
        if self._zoom > 1:
            finest = backbones.resize(finest, tuple(self._zoom * side for side in finest.shape[-2:]))
        return sum((backbones.resize(stage, finest.shape[-2:]) for stage in coarser), finest).relu()


def _build_body(job: CountingJob, pretrained: bool) -> Any:
    config, bands, stride = job.model, job.data.input_channels, job.model.reduction // job.model.downscale
    if config.factory:
        return _OwnBackbone(backbones.own_module(job), stride, bands)
    shape = stride, max(_CELL, stride), config.stages, bands
    if config.pyramid:
        body: nn.Module = backbones.Stages(config.backbone, pretrained, *shape)
    else:
        body = backbones.build_backbone(config, pretrained, *shape)
    if config.head == "clip" and "resnet" in config.backbone:
        undilate(body)
    return body


def _build_decoder(config: CountModelConfig, body: Any) -> tuple[nn.Sequential, int]:
    """With the width of its output."""
    decoder, layers = nn.Sequential(), [(outputs, 3) for outputs in config.decoder or []]
    width = config.pyramid or body.channels
    if config.pyramid:
        decoder.append(_Pyramid(body.channels, width, body.zoom))
    if (layers[-1][0] if layers else width) > _WIDEST_FEATURES and config.head in ("classification", "zip"):
        layers.append((_WIDEST_FEATURES, 1))
    for outputs, kernel in layers:
        convolution, width = nn.Conv2d(width, outputs, kernel, padding=kernel // 2), outputs
        decoder.extend([start_as_kaiming(convolution), nn.ReLU(inplace=True)])
    if config.head == "clip":
        count = 2 if "resnet101" in config.backbone else 1
        decoder.extend(residual_block(width, is_bottleneck="resnet" in config.backbone) for _ in range(count))
    return decoder, width


class CountingModel(nn.Module):
    """The first channels are the density maps, whose sums are the counts. The head's raw outputs for each follow."""

    def __init__(self, job: CountingJob, head: Head, pretrained: bool) -> None:
        super().__init__()
        config, bands = job.model, job.data.input_channels
        self._reduction, self._downscale = config.reduction, config.downscale
        self._density, self._channels = head.density, head.channels
        is_clip = config.head == "clip"  # which takes ImageNet's statistics, as in the original, and not CLIP's
        self.normalise = backbones.Normalise(None if config.factory or is_clip else config.backbone, bands)
        self.body = _build_body(job, pretrained)
        self.prompts = VisualPrompts(self.body, config) if config.prompt_tokens else None
        self.head, width = _build_decoder(config, self.body)
        outputs = job.data.density_maps * head.channels
        self.cls: TextLogits | nn.Conv2d
        if is_clip:
            self.cls = TextLogits(width, outputs, cast(int, config.text_width))
        else:
            self.cls = nn.Conv2d(width, outputs, 1)
            nn.init.normal_(self.cls.weight, std=1e-3)  # small, so that the first bias decides
        # Resized features line up with the blocks only in an image of whole cells, and CLIP's ResNets take no other.
        # Released models keep their padding, and a plain ViT does its own.
        in_cells = (is_clip or config.downscale > 1) and not isinstance(self.body, backbones.PlainViT)
        self._multiple = max(_CELL * config.downscale, config.reduction) if in_cells else config.reduction
        if config.pyramid:
            self._multiple = self.body.cell * config.downscale

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (backbones.blocks(side, self._reduction) for side in images.shape[-2:])
        images = backbones.pad_to_multiple(self.normalise(images), self._multiple)
        features = self.head(self.body(F.avg_pool2d(images, self._downscale) if self._downscale > 1 else images))
        if self._multiple != self._reduction:
            features = features[..., :rows, :columns]
        # A count is the sum of thousands of small values, which half precision would bias.
        with torch.autocast(features.device.type, enabled=False):
            outputs = self.cls(features.float()).contiguous()
            return torch.cat([*map(self._density, outputs.split(self._channels, dim=1)), outputs], dim=1)


def build_model(job: CountingJob, head: Head, pretrained: bool) -> CountingModel:
    model = CountingModel(job, head, pretrained)
    return cast(CountingModel, backbones.prepare_for_training(model, model.body, job.model))
