"""The recipe that `init` writes: what the labels are like, and the model, crops and loss that suit them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from raytrain_jobs.data.validation import assume
from raytrain_jobs.engine.task import Suggestions
from raytrain_jobs.errors import name_some
from raytrain_jobs.models.backbones import is_plain_vit
from raytrain_jobs.tasks.segmentation.config import SegmentationJob
from raytrain_jobs.tasks.segmentation.masks import IGNORED

_DINOV2 = "facebook/dinov2-small"
_THIN_WIDTH = 7
"""In pixels: half of one of DINOv2's patches."""
_RARE_SHARE = 0.02
_LEAST_VIT_SIDE = 112
_MANY_IMAGES = 500
_BATCH_SIZE = 8


@dataclass(frozen=True)
class LabelProfile:
    image_count: int
    short_side: int
    long_side: int
    thin: list[str]
    rare: list[str]
    is_mostly_thin: bool
    """Whether most classes are, apart from the largest."""
    has_no_up: bool
    """Whether each class is about as common in the upper half of the images as in the lower."""


def profile_labels(
    masks: Iterable[Tensor], pixels: list[int], names: list[str], image_count: int
) -> LabelProfile | None:
    """From a few `masks`, and the `pixels` of each class in all of them. None without masks."""

    def count(labels: Tensor) -> Tensor:
        return (labels.flatten().long() - IGNORED).bincount(minlength=len(pixels) + 1)[1:]

    sizes, (area, upper, outline) = [], torch.zeros(3, len(pixels), dtype=torch.long)
    for mask in masks:
        sizes.append(sorted(mask.shape))
        area += count(mask)
        upper += count(mask[: len(mask) // 2])
        for rows in (mask, mask.T):
            differs = rows[1:] != rows[:-1]
            outline += count(rows[1:][differs]) + count(rows[:-1][differs])
    if not sizes:
        return None
    # A line's outline is twice its length, so this is its width.
    thin = (2 * area / outline < _THIN_WIDTH).nonzero().flatten().tolist()
    smaller = set(thin) - {pixels.index(max(pixels))}
    short_side, long_side = (int(median(sides)) for sides in zip(*sizes, strict=True))
    return LabelProfile(
        image_count,
        short_side,
        long_side,
        thin=[names[index] for index in thin],
        rare=[name for name, own in zip(names, pixels, strict=True) if 0 < own < _RARE_SHARE * sum(pixels)],
        is_mostly_thin=2 * len(smaller) > int(area.count_nonzero()) - 1,
        has_no_up=bool(((upper / area - 0.5).abs()[area > 0] < 0.15).all()),
    )


def choose_recipe(job: SegmentationJob, labels: LabelProfile, given: Collection[str]) -> Suggestions:
    """`job` is resolved. What the user has `given` keys for is left to them, since ours might not go with theirs."""

    def is_given(*prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in given if key not in job.inference_keys)

    has_gpu = torch.cuda.is_available() if job.run.gpu == "auto" else job.run.gpu
    with_unet = {"model.pretrained", "model.freeze_backbone", "model.norm", *job.inference_keys}
    with_unet |= {"model.architecture"} if job.model.architecture == "unet" else set()
    takes_unet = all(key in with_unet for key in given if key.startswith("model."))
    if job.model.architecture in ("conv", "linear"):
        why, recipe = (
            "You chose a ViT or a head for one",
            _vit(job, labels, has_gpu, job.model.backbone if is_given("model.backbone") else _DINOV2),
        )
    elif takes_unet and (unfit := _against_vit(job, labels)):
        why, recipe = f"{unfit}, so this is a U-Net", _unet(labels, has_gpu)
        if is_given("optimizer.name", "optimizer.factory"):
            del recipe["optimizer.lr"]
    elif is_given("model.", "optimizer."):
        why, recipe = "You set keys of the model or the optimiser, so the others have general values", {}
    else:
        # Not DINOv2 unasked: its keys would refuse overrides that such a job has always taken, such as a U-Net.
        why, recipe = "The images are photographs and most classes are broad, so this is an FPN", {}
        assume("DINOv2 may score higher on such images: give init model.architecture=conv.")
    size = f"{labels.image_count} images of about {labels.long_side} x {labels.short_side}"
    assume(
        f"{why} (model.architecture)." + f" It is sized for {size} on a {'GPU' if has_gpu else 'CPU'}." * bool(recipe)
    )

    if recipe and not is_given("schedule.", "train.steps", "train.epochs"):
        recipe["schedule.warmup"] = (20, "")
    if job.model.pretrained and not job.model.freeze_backbone and is_plain_vit(job.model.backbone):
        recipe.setdefault("optimizer.group_lr.body", (0.0001, "the backbone's rate"))
    if is_given("data.augment.method"):  # it gives the scale another meaning
        recipe.pop("data.augment.scale", None)
    if hard := [
        f"{kind} ({name_some(names)})" for kind, names in (("thin", labels.thin), ("rare", labels.rare)) if names
    ]:
        recipe["data.augment.rare_class_sampling"] = (0.5, f"for the classes that are {' or '.join(hard)}")
        if not is_given("loss."):
            recipe["loss.dice"] = (1.0, "beside cross-entropy, in which thin and rare classes weigh little")
    return recipe


def _against_vit(job: SegmentationJob, labels: LabelProfile) -> str | None:
    if labels.is_mostly_thin:
        return (
            f"Most classes are under {_THIN_WIDTH} pixels wide ({name_some(labels.thin)}), finer than a ViT's patches"
        )
    if not job.data.takes_photographs:
        return "The images are not photographs, which DINOv2 was trained on"
    return "The images are too small for a ViT's patches" if labels.short_side < _LEAST_VIT_SIDE else None


def _sized(labels: LabelProfile, has_gpu: bool, crop: int, cpu_steps: int) -> Suggestions:
    """`cpu_steps` take two cores about ten minutes or less."""
    least_steps, epochs, validations = (2000, 10, 10) if has_gpu else (cpu_steps, 2, 2)
    steps = max(least_steps, epochs * labels.image_count // _BATCH_SIZE)
    return {
        "data.augment.crop": (max(32, min(labels.short_side, crop) // 32 * 32), "side of the training crops"),
        "data.augment.color_jitter": (0.2, ""),
        "train.steps": (steps, "" if has_gpu else "short, for a CPU"),
        "train.validate_every": (-(-steps // validations), ""),
    }


def _vit(job: SegmentationJob, labels: LabelProfile, has_gpu: bool, backbone: str) -> Suggestions:
    crop = 448 if has_gpu else 224
    recipe = _sized(labels, has_gpu, crop, cpu_steps=240) | {
        "data.augment.scale": ([0.8, 1.5], "zoom"),
        "model.architecture": ("conv", "or linear; unet, fpn and the like need another backbone, such as resnet18"),
        "model.backbone": (backbone, "or any timm model; its weights are downloaded once"),
        "optimizer.lr": (0.0015, ""),
    }
    if job.model.architecture != "linear":
        recipe["model.head_channels"] = (128 if has_gpu else 64, "")
    if labels.long_side > 4 * crop:
        recipe["model.window"] = (2 * crop, "attention over a whole image of this size would be slow")
    if job.model.freeze_backbone or not job.model.pretrained:
        return recipe
    recipe["optimizer.group_lr.body"] = (0.0001, "the backbone's rate")
    if job.model.trainable_blocks or not is_plain_vit(backbone):
        return recipe
    if has_gpu and labels.image_count >= _MANY_IMAGES:
        return recipe | {"optimizer.layer_decay": (0.8, "each earlier block learns more slowly")}
    return recipe | {"model.trainable_blocks": (4, "enough for few images, or a CPU; none trains the whole backbone")}


def _unet(labels: LabelProfile, has_gpu: bool) -> Suggestions:
    cpu_crop = 96 if labels.is_mostly_thin else 128  # a line needs little of its surroundings
    recipe = _sized(labels, has_gpu, 256 if has_gpu else cpu_crop, cpu_steps=500) | {
        "model.architecture": ("unet", "or fpn, deeplabv3, segformer..."),
        "model.backbone": ("resnet18.a1_in1k", "any timm model; its ImageNet weights are downloaded once"),
        "optimizer.lr": (0.002, ""),
    }
    if labels.is_mostly_thin:
        recipe["data.augment.scale"] = ([1.0, 1.0], "no zoom, which would break up thin lines in the masks")
    if labels.has_no_up:
        recipe["data.augment.rotate90"] = (1.0, "the classes lie alike at the top and the bottom; 0 if up matters")
    return recipe
