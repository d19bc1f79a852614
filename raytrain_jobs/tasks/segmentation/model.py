"""Models from images, [B, 3, H, W] in 0..255, to logits, [B, classes, H, W], at any size."""

import inspect
from functools import reduce
from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation.config import Model, SegmentationJob
from raytrain_jobs.tasks.segmentation.deeplab import DeepLabV3Head
from raytrain_jobs.vision.backbones import (
    Backbone,
    Normalise,
    any_size_options,
    pad_to_multiple,
    pretrained_options,
    resize,
)
from raytrain_jobs.vision.norm import prepare_for_training
from raytrain_jobs.vision.own_module import own_module

# Arguments of segmentation-models-pytorch that other keys set, or that would change what a model returns.
_NOT_OPTIONS = {
    *("self", "kwargs", "encoder_name", "encoder_weights", "encoder_output_stride"),
    *("in_channels", "classes", "activation", "aux_params"),
}
# These pool their features, which a smaller input would use up.
_LEAST_SIDE = {"pan": 128, "pspnet": 64}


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
    def __init__(self, config: Model, class_count: int, crop: int, pretrained: bool) -> None:
        super().__init__()
        stride, width = config.output_stride, config.head_channels
        pool_window = max(1, round(crop / stride)) if config.pooling == "sliding" else None
        self.normalise = Normalise(config.backbone)
        self.body = Backbone(config.backbone, pretrained, stride, dilate_to=stride)
        self.head = DeepLabV3Head(self.body.channels, width, width, stride, pool_window)
        self.cls = nn.Conv2d(width, class_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        return resize(_plain(self.cls(self.head(self.body(self.normalise(images))))), images.shape[-2:])


class SmpModel(nn.Module):
    """An architecture of segmentation-models-pytorch, with the same three parts."""

    def __init__(self, config: Model, class_count: int, pretrained: bool) -> None:
        super().__init__()
        with pretrained_options(config.backbone, pretrained) as source:
            try:
                network = _smp_class(config)(
                    encoder_name=f"tu-{config.backbone}",
                    encoder_weights=pretrained or None,
                    classes=class_count,
                    **smp_options(config),
                    **source,
                )
            except (TypeError, ValueError, AssertionError, RuntimeError, AttributeError) as error:
                raise InputError(
                    f"model.architecture {config.architecture} cannot be built on model.backbone "
                    f"{config.backbone} ({error}); change one of them, or model.options."
                ) from error
        self.normalise = Normalise(config.backbone)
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
        padded = pad_to_multiple(self.normalise(images), self._multiple, self._least_side)
        features = self.body(padded)
        logits = self.cls(self.head(*features) if self._is_dpt else self.head(features))
        return resize(_plain(logits), padded.shape[-2:])[..., : images.shape[-2], : images.shape[-1]]


class OwnModel(nn.Module):
    """The user's module, from normalised images to logits at any stride."""

    def __init__(self, job: SegmentationJob) -> None:
        super().__init__()
        self.normalise, self.body, self._class_count = Normalise(None), own_module(job), len(job.data.class_names)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.body(self.normalise(images))
        logits = logits["out"] if isinstance(logits, dict) else logits  # as torchvision's models return them
        if logits.ndim != 4 or logits.shape[1] != self._class_count:
            raise InputError(
                f"The module of model.factory returns {list(logits.shape)}; return [B, {self._class_count}, h, w]."
            )
        return resize(_plain(logits), images.shape[-2:])


def _smp_class(config: Model) -> Any:
    return smp.MODEL_ARCHITECTURES_MAPPING[config.architecture.removeprefix("smp_")]


def smp_options(config: Model) -> dict[str, Any]:
    accepted = inspect.signature(_smp_class(config).__init__).parameters
    known = [name for name in accepted if name not in _NOT_OPTIONS]
    for name in config.options.keys() - set(known):
        raise InputError(f"model.options.{name} is not an option of {config.architecture}; use {', '.join(known)}.")
    options = dict(config.options)
    if "deeplab" in config.architecture:
        options["encoder_output_stride"] = config.output_stride
    return options | any_size_options(config.backbone, {"features_only": True})


def build_model(job: SegmentationJob, pretrained: bool) -> nn.Module:
    config, class_count = job.model, len(job.data.class_names)
    model: DeepLabV3 | SmpModel | OwnModel
    if config.factory:
        model = OwnModel(job)
    elif config.architecture == "deeplabv3":
        model = DeepLabV3(config, class_count, job.data.augment.crop, pretrained)
    else:
        model = SmpModel(config, class_count, pretrained)
    return prepare_for_training(model, model.body, config)
