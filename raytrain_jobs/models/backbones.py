"""Any timm model or DINOv2 as a feature extractor, or the user's own module, with `model.norm` and freezing."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import cycle, islice
from typing import Any

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import try_to_load_from_cache
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import convert_sync_batchnorm
from timm.models import adapt_input_conv
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raytrain_jobs.config.image_job import DINOV2, BackboneSection
from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError
from raytrain_jobs.models import dinov2
from raytrain_jobs.models.blocks import freeze_all_but_last


def _similar_backbones(name: str) -> str:
    known = [*timm.list_models(), *timm.list_pretrained(), *DINOV2]
    return " or ".join(difflib.get_close_matches(name.lower(), known, n=2) or ["resnet18"])


@contextmanager
def pretrained_options(name: str, pretrained: bool) -> Iterator[dict[str, Any]]:
    """Options for timm that use cached weights without asking the hub, or else a clear error."""
    if not pretrained:
        yield {}
        return
    source = timm.get_pretrained_cfg(name)
    cached = source and source.hf_hub_id and try_to_load_from_cache(source.hf_hub_id, "model.safetensors")
    if isinstance(cached, str):
        yield {"pretrained_cfg_overlay": {"file": cached, "custom_load": False}}
        return
    with _downloading(name):
        yield {}


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot download the weights of model.backbone {name} ({str(error).splitlines()[0]}); "
            "check the connection and HF_HOME, or set model.pretrained=false."
        ) from error


class Normalise(nn.Module):
    """From pixels in 0..255 to what the backbone was trained on. It is saved with the weights."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, backbone: str | None, bands: int = 3) -> None:
        super().__init__()
        source = timm.get_pretrained_cfg(dinov2.timm_name(backbone)) if backbone else None
        mean, deviation = (source.mean, source.std) if source else (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        if bands != 3:  # timm repeats the stem's weights in the same way
            mean, deviation = (tuple(islice(cycle(of), bands)) for of in (mean, deviation))
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(deviation).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)


def pad_to_multiple(images: Tensor, multiple: int, least: int = 0) -> Tensor:
    """Zeros on the right and at the bottom."""
    height, width = images.shape[-2:]
    extra = [blocks(torch.sym_max(side, least), multiple) * multiple - side for side in (width, height)]
    return F.pad(images, (0, extra[0], 0, extra[1])) if torch.compiler.is_exporting() or any(extra) else images


def blocks(length: Any, side: int) -> int:
    """Rounded up, without the negative numbers that ONNX divides differently."""
    return (length + side - 1) // side


def resize(features: Tensor, size: tuple[int, ...]) -> Tensor:
    """[B, C, h, w] to [B, C, *size], bilinearly."""
    if not torch.compiler.is_exporting() and features.shape[-2:] == size:
        return features
    return F.interpolate(features, size, mode="bilinear", align_corners=False)


class Backbone(nn.Module):
    """[B, bands, H, W] to the last feature map, [B, channels, ceil(H / stride), ceil(W / stride)].

    It dilates down to `dilate_to` where the model can, and resizes its features for the rest.
    """

    def __init__(
        self, name: str, pretrained: bool, stride: int, dilate_to: int, stages: int | None = None, bands: int = 3
    ) -> None:
        super().__init__()
        options, self._is_dilated = _workable_options(name, dilate_to, stages)
        with pretrained_options(name, pretrained) as source:
            features: Any = timm.create_model(name, pretrained=pretrained, in_chans=bands, **options, **source)
        self.features = features
        self.channels: int = features.feature_info.channels()[-1]
        self._reduction: int = features.feature_info.reduction()[-1]
        self.stride = stride

    def forward(self, images: Tensor) -> Tensor:
        # Convolutional models that can dilate take any size; others need whole patches.
        padded = images if self._is_dilated else pad_to_multiple(images, self._reduction)
        features = self.features(padded)[-1]
        if getattr(self.features, "output_fmt", None) == "NHWC":
            features = features.permute(0, 3, 1, 2)
        if padded is images:
            return resize(features, tuple(blocks(side, self.stride) for side in images.shape[-2:]))
        rows, columns = (blocks(side, self.stride) for side in images.shape[-2:])
        return resize(features, tuple(blocks(side, self.stride) for side in padded.shape[-2:]))[..., :rows, :columns]


class Stages(nn.Module):
    """[B, bands, H, W] to a `Backbone`'s feature maps at `stride` or coarser. H and W are multiples of `cell`."""

    def __init__(
        self, name: str, pretrained: bool, stride: int, dilate_to: int, stages: int | None = None, bands: int = 3
    ) -> None:
        super().__init__()
        if is_plain_vit(name):
            raise InputError(f"model.pyramid is set, but {name} is a plain ViT, which has one resolution; remove it.")
        options, _ = _workable_options(name, dilate_to, stages)
        with torch.device("meta"):
            last: Any = timm.create_model(name, **options).feature_info
        count = last.out_indices[0] % len(last) + 1
        kept = [number for number in range(count) if last.reduction(number) >= stride]
        if len({last.reduction(number) for number in kept}) < 2:
            problem = f"model.pyramid is set, but {name} has only one resolution of {stride} pixels or coarser here"
            raise InputError(f"{problem}; remove it, or use a model.reduction of 8 and model.stages of 4 or more.")
        with pretrained_options(name, pretrained) as source:
            options = options | source | {"out_indices": kept}
            features: Any = timm.create_model(name, pretrained=pretrained, in_chans=bands, **options)
        self.features = features
        self.channels: list[int] = features.feature_info.channels()
        self.cell: int = features.feature_info.reduction()[-1]
        self.zoom: int = features.feature_info.reduction()[0] // stride
        """From the finest map to `stride`."""

    def forward(self, images: Tensor) -> list[Tensor]:
        is_last_axis = getattr(self.features, "output_fmt", None) == "NHWC"
        return [one.permute(0, 3, 1, 2) if is_last_axis else one for one in self.features(images)]


class PlainViT(nn.Module):
    """[B, bands, H, W] to the patch tokens as a map, [B, channels, ceil(H / stride), ceil(W / stride)].

    Without a `stride` it is the patch size. `stages` keeps only that many blocks.
    """

    def __init__(
        self, config: BackboneSection, pretrained: bool, stride: int | None, stages: int | None = None, bands: int = 3
    ) -> None:
        super().__init__()
        vit = create_vit(config.backbone, pretrained, bands)
        if stages and stages > len(vit.blocks):
            raise InputError(f"model.stages is {stages}, but {config.backbone} has {len(vit.blocks)} blocks; lower it.")
        vit.prune_intermediate_layers([stages - 1 if stages else -1], prune_norm=config.final_norm is False)
        self.features = nn.ModuleDict({"model": vit})  # as in a Backbone, so that weights move between the two
        last = vit.feature_info[-1]
        # SAM's final norm is part of a projection.
        self.channels: int = (config.final_norm and last.get("num_chs_norm")) or last["num_chs"]
        self.patch: int = last["reduction"]
        self.stride = stride or self.patch

    def forward(self, images: Tensor) -> Tensor:
        vit: Any = self.features["model"]
        padded = pad_to_multiple(pad_to_multiple(images, self.stride), self.patch)
        (features,) = vit.forward_intermediates(padded, indices=1, norm=True, intermediates_only=True)
        if self.stride == self.patch:
            return features
        # By a factor, not to a size, which would shift the far cells where the stride does not divide the patches.
        features = F.interpolate(features, scale_factor=self.patch / self.stride, mode="bilinear")
        return features[..., : blocks(images.shape[-2], self.stride), : blocks(images.shape[-1], self.stride)]


def create_vit(backbone: str, pretrained: bool, bands: int = 3) -> Any:
    """timm's whole model, for images of any number of patches."""
    name = dinov2.timm_name(backbone)
    options: dict[str, Any] = any_size_options(name, {"features_only": True}) | {"in_chans": bands}
    if backbone not in DINOV2:
        with pretrained_options(name, pretrained) as source:
            return timm.create_model(name, pretrained=pretrained, **options, **source)
    vit = timm.create_model(name, **options)
    if pretrained:
        with _downloading(backbone):
            tensors = dinov2.download(backbone)
        tensors["patch_embed.proj.weight"] = adapt_input_conv(bands, tensors["patch_embed.proj.weight"])
        vit.load_state_dict(tensors)
    return vit


@cache
def is_plain_vit(backbone: str) -> bool:
    """Whether it has patches, and then blocks that all work at one resolution."""
    if not timm.is_model(name := dinov2.timm_name(backbone)):
        return False
    with torch.device("meta"):
        model: Any = timm.create_model(name.partition(".")[0])  # without the tag, which has its own check
    parts = ("patch_embed", "blocks", "feature_info", "prune_intermediate_layers")
    return all(hasattr(model, part) for part in parts) and len({of["reduction"] for of in model.feature_info}) == 1


def build_backbone(
    config: BackboneSection,
    pretrained: bool,
    stride: int | None,
    dilate_to: int,
    stages: int | None = None,
    bands: int = 3,
) -> Backbone | PlainViT:
    """Without a `stride`, a plain ViT gives a cell for each patch, and another model one for `dilate_to` pixels."""
    if config.wants_plain_vit and is_plain_vit(config.backbone):
        return PlainViT(config, pretrained, stride, stages, bands)
    return Backbone(config.backbone, pretrained, stride or dilate_to, dilate_to, stages, bands)


def _workable_options(name: str, dilate_to: int, stages: int | None) -> tuple[dict[str, Any], bool]:
    base: dict[str, Any] = {"features_only": True, "out_indices": (-1 if stages is None else stages - 1,)}
    if stages and _problem_with(name, **base) and not _problem_with(name, features_only=True):
        raise InputError(f"model.stages is {stages}, but {name} has fewer; lower it.")
    if dilate_to < 32 and _problem_with(name, **base, output_stride=dilate_to) is None:
        return base | {"output_stride": dilate_to}, True
    return base | any_size_options(name, base), False


def any_size_options(name: str, base: dict[str, Any]) -> dict[str, Any]:
    """What timm needs to be told for this model to take images of any size."""
    choices: list[dict[str, Any]] = [{}, {"dynamic_img_size": True}, {"strict_img_size": False}]
    for extra in choices:
        if _problem_with(name, **base, **extra) is None:
            return extra
    raise InputError(
        f"model.backbone is {name}, which does not give such features at any image size "
        f"({_problem_with(name, **base)}); choose another, such as resnet50, convnext_tiny or vit_small_patch16_224."
    )


@cache
def _problem_with(name: str, **options: Any) -> str | None:
    """timm does not say which options and sizes a model takes, so they are tried on one without memory."""
    try:
        with torch.device("meta"):
            model: Any = timm.create_model(name, **options).eval()
            side = model.feature_info.reduction()[-1]
            model(torch.zeros(1, 3, 9 * side, 11 * side))
    except NotImplementedError:  # an operation that cannot be tried without memory
        return None
    except (TypeError, AssertionError, ValueError, RuntimeError, IndexError) as error:
        return str(error)
    return None


def own_module(job: Job) -> nn.Module:
    module = job.call_factory("model.factory")
    if not isinstance(module, nn.Module):
        raise InputError(f"model.factory returned a {type(module).__name__}; return a torch.nn.Module.")
    return module


def check_backbone(config: BackboneSection) -> None:
    """It is no part of the job's schema, which must load without torch."""
    name = dinov2.timm_name(config.backbone)
    if not timm.is_model(name):
        raise InputError(f"model.backbone is {name!r}, which timm does not have; try {_similar_backbones(name)}.")
    try:
        weights = timm.get_pretrained_cfg(name)
    except RuntimeError:
        problem = f"model.backbone is {name!r}, with a tag that timm does not have"
        raise InputError(f"{problem}; try {_similar_backbones(name)}.") from None
    if config.pretrained and not (weights and weights.has_weights):
        raise InputError(f"model.pretrained is true, but timm has no weights for {name}; set it to false.")
    if config.final_norm != "auto" and not is_plain_vit(name):
        raise InputError(f"model.final_norm is set, but has no effect on {name}, which is no plain ViT; remove it.")


def prepare_for_training(model: nn.Module, body: nn.Module, config: BackboneSection) -> nn.Module:
    if config.freeze_backbone:
        body.requires_grad_(False)
    elif config.trainable_blocks:
        freeze_all_but_last(body, config.trainable_blocks)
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


def _in_float32(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Autocast does this on a GPU. On a CPU, group norm takes four times as long in bf16."""
    if inputs and getattr(inputs[0], "dtype", None) == torch.bfloat16 and torch.is_autocast_enabled("cpu"):
        return (inputs[0].float(), *inputs[1:])
    return inputs
