"""Random crops, flips, warps and noise for an image and its mask. What is switched off draws no random number."""

import math
import random
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import v2

from raytrain_jobs.data.bands import GREY, jitter
from raytrain_jobs.engine.task import Batch
from raytrain_jobs.tasks.segmentation.config import SegAugmentConfig
from raytrain_jobs.tasks.segmentation.masks import IGNORED

_Box = tuple[int, int, int, int]
"""Top, left, height and width."""
_BLUR_KERNEL, _BLUR_SIGMAS = 7, (0.3, 1.5)
_WARP_SPACING = 64


def augment(sample: Batch, config: SegAugmentConfig) -> Batch:
    """By default the original trainer's. Images resize bilinearly, and masks by nearest neighbour."""
    image, mask, crop = sample["image"], sample["mask"], config.crop
    scale, aspect = cast(list[float], config.scale), cast(list[float], config.aspect)
    if config.method == "resized_crop":
        box, size = transforms.RandomResizedCrop.get_params(image, scale, aspect), [crop, crop]
    else:
        box, size = _zoomed_box(image, crop, scale, aspect)
    if _happens(config.rare_class_sampling):
        box = _moved_onto_a_class(box, mask)
    image = _change_pixels(v2.functional.resized_crop(image, *box, size), config)
    mask = v2.functional.resized_crop(mask[None], *box, size, v2.InterpolationMode.NEAREST_EXACT)[0]
    if size != [crop, crop]:
        top, left = (random.randint(0, crop - side) for side in size)
        padding = (left, crop - size[1] - left, top, crop - size[0] - top)
        image, mask = F.pad(image, padding, value=GREY), F.pad(mask, padding, value=IGNORED)
    if random.random() < config.flip:
        image, mask = image.flip(-1), mask.flip(-1)
    if _happens(config.vertical_flip):
        image, mask = image.flip(-2), mask.flip(-2)
    if _happens(config.rotate90):
        turns = random.randrange(4)
        image, mask = image.rot90(turns, (-2, -1)), mask.rot90(turns, (-2, -1))
    if config.elastic:
        image, mask = _warped(image, mask, config.elastic)
    return {"image": image, "mask": mask}


def _happens(probability: float) -> bool:
    return probability > 0 and random.random() < probability


def _zoomed_box(image: Tensor, crop: int, scale: list[float], aspect: list[float]) -> tuple[_Box, list[int]]:
    """What a crop of the zoomed image would show, and its size there. Only that part need be resized."""
    zoom = random.uniform(*scale)
    stretch = math.exp(random.uniform(*map(math.log, aspect)) / 2)
    starts, extents, size = [], [], []
    for side, factor in zip(image.shape[-2:], (zoom * stretch, zoom / stretch), strict=True):
        extents.append(min(side, max(1, round(crop / factor))))
        starts.append(random.randint(0, side - extents[-1]))
        size.append(min(crop, max(1, round(side * factor))))
    return (starts[0], starts[1], extents[0], extents[1]), size


def _moved_onto_a_class(box: _Box, mask: Tensor) -> _Box:
    """Anywhere that it covers a random pixel of one of the mask's classes."""
    counts = (mask.flatten() - IGNORED).bincount()[1:].tolist()
    if not any(counts):
        return box
    # By the root, since the inverse itself would spend most crops on specks.
    (label,) = random.choices(range(len(counts)), [count and count**-0.5 for count in counts])
    pixel = (mask == label).nonzero()[random.randrange(counts[label])].tolist()
    top, left = (
        random.randint(max(0, place - extent + 1), min(place, side - extent))
        for place, extent, side in zip(pixel, box[2:], mask.shape, strict=True)
    )
    return top, left, box[2], box[3]


def _change_pixels(image: Tensor, config: SegAugmentConfig) -> Tensor:
    if config.color_jitter:
        image = jitter(image, config.color_jitter)
    if _happens(config.blur_probability) and min(image.shape[-2:]) > _BLUR_KERNEL // 2:  # it mirrors the border
        image = v2.functional.gaussian_blur(image, [_BLUR_KERNEL] * 2, [random.uniform(*_BLUR_SIGMAS)] * 2)
    if config.gaussian_noise:
        noisy = image + 255 * random.uniform(0, config.gaussian_noise) * torch.randn(image.shape)
        image = noisy if image.is_floating_point() else noisy.round().clamp(0, 255).to(image.dtype)
    return image


def _warped(image: Tensor, mask: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """As in the U-Net paper: the nodes of a coarse grid move at random, and the pixels between them smoothly."""
    crop = mask.shape[-1]
    nodes = 1 + max(1, round(crop / _WARP_SPACING))
    moves = F.interpolate(deviation * torch.randn(1, 2, nodes, nodes), (crop, crop), mode="bicubic", align_corners=True)
    field = moves.permute(0, 2, 3, 1) * 2 / crop  # torchvision counts from -1 to 1
    warped = v2.functional.elastic(mask[None], field, v2.InterpolationMode.NEAREST, fill=[IGNORED])[0]
    return v2.functional.elastic(image, field, fill=[GREY]), warped
