"""Models from images, [B, C, H, W] in 0..255, to logits, [B, classes, H, W], at any size."""

import inspect
import math
from functools import reduce
from itertools import product
from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.models import backbones
from raytrain_jobs.tasks.segmentation.config import SegmentationJob, SegModelConfig

# Arguments of segmentation-models-pytorch that other keys set, or that would change what a model returns.
_NOT_OPTIONS = {
    *("self", "kwargs", "encoder_name", "encoder_weights", "encoder_output_stride"),
    *("in_channels", "classes", "activation", "aux_params"),
}
# These pool their features, which a smaller input would use up.
_LEAST_SIDE = {"pan": 128, "pspnet": 64}
_UNBUILDABLE = (TypeError, ValueError, AssertionError, RuntimeError, AttributeError)
_SLOPE = 0.01


def _plain(logits: Tensor) -> Tensor:
    """The loss needs float32 with a plane a class, which is cheapest before the logits are enlarged."""
    return logits.float().contiguous()


def _plain_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return _plain(*inputs)


class _Sum(nn.Module):
    """FPN stacks its maps to add them, which copies them out of the channels-last format."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        return reduce(torch.add, maps)


class DeepLabV3(nn.Module):
    """Images [B, C, H, W] to logits [B, classes, H, W], by atrous pooling over a dilated backbone."""

    def __init__(self, config: SegModelConfig, class_count: int, crop: int, pretrained: bool, bands: int = 3) -> None:
        super().__init__()
        stride, width = config.output_stride, config.head_channels
        pool_window = max(1, round(crop / stride)) if config.pooling == "sliding" else None
        self.normalise = backbones.Normalise(config.backbone, bands)
        self.body = backbones.build_backbone(config, pretrained, stride, dilate_to=stride, bands=bands)
        self.head = DeepLabV3Head(self.body.channels, width, width, stride, pool_window)
        self.cls = nn.Conv2d(width, class_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        return backbones.resize(_plain(self.cls(self.head(self.body(self.normalise(images))))), images.shape[-2:])


class LightModel(nn.Module):
    """A linear layer on a backbone's last features, or a `ConvHead`: enough for a foundation model."""

    def __init__(self, config: SegModelConfig, class_count: int, pretrained: bool, bands: int = 3) -> None:
        super().__init__()
        self.normalise = backbones.Normalise(config.backbone, bands)
        self.body = backbones.build_backbone(config, pretrained, stride=None, dilate_to=16, bands=bands)
        self.head = ConvHead(self.body.channels, config.head_channels, bands) if config.architecture == "conv" else None
        if config.norm != "batch" and not self.head and isinstance(self.body, backbones.PlainViT):
            raise InputError(f"model.norm is {config.norm}, but a ViT with a linear head has no batch norm; remove it.")
        self.cls = nn.Conv2d((self.head or self.body).channels, class_count, 1)
        self._multiple = math.lcm(self.body.stride, ConvHead.stride if self.head else 1)

    def forward(self, images: Tensor) -> Tensor:
        padded = backbones.pad_to_multiple(self.normalise(images), self._multiple)
        features = self.body(padded)
        logits = self.cls(self.head(features, padded) if self.head else features)
        return backbones.resize(_plain(logits), padded.shape[-2:])[..., : images.shape[-2], : images.shape[-1]]


class SmpModel(nn.Module):
    """An architecture of segmentation-models-pytorch, with the same three parts."""

    def __init__(self, config: SegModelConfig, class_count: int, pretrained: bool, bands: int = 3) -> None:
        super().__init__()
        problem = f"model.architecture {config.architecture} cannot be built on model.backbone {config.backbone}"
        encoder = {"encoder_name": f"tu-{config.backbone}", "encoder_weights": pretrained or None, "in_channels": bands}
        with (
            backbones.pretrained_options(config.backbone, pretrained) as source,
            explained(_UNBUILDABLE, problem, "change one of them, or model.options"),
        ):
            network = _smp_class(config)(classes=class_count, **encoder, **_smp_options(config), **source)
        self.normalise = backbones.Normalise(config.backbone, bands)
        self.body, self.head, self.cls = network.encoder, network.decoder, network.segmentation_head
        if config.architecture == "fpn" and self.head.merge.policy == "add":
            self.head.merge = _Sum()
        for layer in self.cls.children():
            if isinstance(layer, nn.Upsample):
                layer.register_forward_pre_hook(_plain_input)
        self._is_dpt = config.architecture == "dpt"
        self._multiple = 2 * self.body.output_stride if self._is_dpt else 32
        self._least_side = _LEAST_SIDE.get(config.architecture, 0)

    def forward(self, images: Tensor) -> Tensor:
        padded = backbones.pad_to_multiple(self.normalise(images), self._multiple, self._least_side)
        features = self.body(padded)
        logits = self.cls(self.head(*features) if self._is_dpt else self.head(features))
        return backbones.resize(_plain(logits), padded.shape[-2:])[..., : images.shape[-2], : images.shape[-1]]


class OwnModel(nn.Module):
    """The user's module, from normalised images to logits at any stride."""

    def __init__(self, job: SegmentationJob) -> None:
        super().__init__()
        self.normalise, self.body = backbones.Normalise(None, job.data.input_channels), backbones.own_module(job)
        self._class_count = len(job.data.class_names)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.body(self.normalise(images))
        logits = logits["out"] if isinstance(logits, dict) else logits  # as torchvision's models return them
        if logits.ndim != 4 or logits.shape[1] != self._class_count:
            wanted = f"[B, {self._class_count}, h, w]"
            raise InputError(f"The module of model.factory returns {list(logits.shape)}; return {wanted}.")
        return backbones.resize(_plain(logits), images.shape[-2:])


def _smp_class(config: SegModelConfig) -> Any:
    return smp.MODEL_ARCHITECTURES_MAPPING[config.architecture.removeprefix("smp_")]


def check_options(config: SegModelConfig) -> None:
    accepted = inspect.signature(_smp_class(config).__init__).parameters
    known = [name for name in accepted if name not in _NOT_OPTIONS]
    for name in config.options.keys() - set(known):
        raise InputError(f"model.options.{name} is not an option of {config.architecture}; use {', '.join(known)}.")


def _smp_options(config: SegModelConfig) -> dict[str, Any]:
    check_options(config)
    options = dict(config.options)
    if "deeplab" in config.architecture:
        options["encoder_output_stride"] = config.output_stride
    return options | backbones.any_size_options(config.backbone, {"features_only": True})


def build_model(job: SegmentationJob, pretrained: bool) -> nn.Module:
    config, class_count = job.model, len(job.data.class_names)
    model: DeepLabV3 | LightModel | SmpModel | OwnModel
    if config.factory:
        model = OwnModel(job)
    elif config.architecture == "deeplabv3":
        model = DeepLabV3(config, class_count, job.data.augment.crop, pretrained, job.data.input_channels)
    elif config.architecture in ("linear", "conv"):
        model = LightModel(config, class_count, pretrained, job.data.input_channels)
    else:
        model = SmpModel(config, class_count, pretrained, job.data.input_channels)
    return backbones.prepare_for_training(model, model.body, config)


def _norm(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(_SLOPE, inplace=True))


def _convolution(inputs: int, outputs: int, dilation: int | None = None) -> nn.Conv2d:
    """1 x 1, or with a dilation 3 x 3."""
    layer = nn.Conv2d(inputs, outputs, 3 if dilation else 1, padding=dilation or 0, dilation=dilation or 1, bias=False)
    nn.init.xavier_normal_(layer.weight, nn.init.calculate_gain("leaky_relu", _SLOPE))
    return layer


def _halving(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), *_norm(outputs))


class ConvHead(nn.Module):
    """Features [B, inputs, h, w] and their images [B, bands, H, W] to [B, channels, H / 2, W / 2].

    A patch is too coarse for edges and thin things, so two convolutions of the image correct it on the way up.
    The features meet no batch norm, whose statistics would follow the classes that a few crops happen to show.
    """

    stride = 4
    """Of the coarser of those two."""

    def __init__(self, inputs: int, width: int, bands: int) -> None:
        super().__init__()
        half, quarter = backbones.blocks(width, 2), backbones.blocks(width, 4)
        self.channels = half
        self.detail = nn.ModuleList([_halving(bands, quarter), _halving(quarter, half)])
        doubling = nn.Sequential(nn.ConvTranspose2d(inputs, width, 2, stride=2), nn.GELU())
        self.narrow = nn.ModuleList([doubling, nn.Conv2d(width, half, 1)])
        self.correct = nn.ModuleList(
            nn.Sequential(nn.Conv2d(own + more, own, 3, padding=1), nn.GELU())
            for own, more in ((width, half), (half, quarter))
        )

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        fine = self.detail[0](images)
        for narrow, correct, detail in zip(self.narrow, self.correct, (self.detail[1](fine), fine), strict=True):
            features = backbones.resize(narrow(features), detail.shape[-2:])
            features = features + correct(torch.cat([features, detail], dim=1))
        return features


class DeepLabV3Head(nn.Module):
    """[B, inputs, h, w] to [B, outputs, h, w].

    Training pools over a whole crop. With `pool_window`, inference pools over that many features,
    so a large image is seen as the crops were.
    """

    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int, pool_window: int | None) -> None:
        super().__init__()
        dilations = [None, *(rate * 16 // stride for rate in (6, 12, 18))]
        self.branches = nn.ModuleList(_convolution(inputs, hidden, dilation) for dilation in dilations)
        self.branch_norm = _norm(4 * hidden)
        self.project = _convolution(4 * hidden, outputs)
        self.pool_in = _convolution(inputs, hidden)
        self.pool_norm = _norm(hidden)
        self.pool_project = _convolution(hidden, outputs)
        self.out_norm = _norm(outputs)
        self.pool_window = pool_window

    def forward(self, features: Tensor) -> Tensor:
        local = self.project(self.branch_norm(torch.cat([branch(features) for branch in self.branches], dim=1)))
        pooled = self.pool_project(self.pool_norm(self.pool_in(self._pool(features))))
        return self.out_norm(local + pooled)

    def _pool(self, features: Tensor) -> Tensor:
        if self.training or self.pool_window is None:
            return features.mean(dim=(2, 3), keepdim=True)
        down, across = (_window_means(side, self.pool_window, features) for side in features.shape[-2:])
        return down @ features @ across.T


def _window_means(length: int, window: int, like: Tensor) -> Tensor:
    """Row i averages the window around i, moved inside. Unlike a pooling layer, a matrix exports at any size."""
    places = torch.arange(length, device=like.device)
    starts = torch.minimum(places - (window - 1) // 2, places[-1] + 1 - window).clamp(min=0)[:, None]
    inside = ((places >= starts) & (places < starts + window)).to(like.dtype)
    return inside / inside.sum(dim=1, keepdim=True)


def infer_logits(model: nn.Module, images: Tensor, config: SegModelConfig) -> Tensor:
    """With windows and test-time augmentation. Where views are averaged, it gives the log of the mean probabilities."""
    size, views = images.shape[-2:], list(product(config.scales, [[], [3]] if config.flip else [[]]))
    if views == [(1.0, [])]:
        return infer(model, images, config)
    total = torch.zeros((), device=images.device)
    for scale, axes in views:
        scaled = backbones.resize(images.float(), tuple(max(1, round(side * scale)) for side in size))
        total = backbones.resize(infer(model, scaled.flip(axes), config).flip(axes), size).softmax(dim=1).add_(total)
    return total.div_(len(views)).clamp_(min=1e-30).log_()


def best_classes(logits: Tensor) -> Tensor:
    """[B, classes, H, W] to [B, H, W]."""
    return logits.max(dim=1).indices  # several times as fast as argmax on a CPU
