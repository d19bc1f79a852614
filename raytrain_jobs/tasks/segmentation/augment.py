"""The original's training augmentation. Images resize bilinearly, and masks by nearest neighbour."""

import math
import random
from typing import cast

import torch.nn.functional as F
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import v2

from raytrain_jobs.engine.task import Batch
from raytrain_jobs.tasks.segmentation.config import Augment
from raytrain_jobs.tasks.segmentation.masks import IGNORED

_PADDING_GREY = 116


def augment(sample: Batch, config: Augment) -> Batch:
    image, mask, crop = sample["image"], sample["mask"], config.crop
    scale, aspect = cast(list[float], config.scale), cast(list[float], config.aspect)
    if config.method == "resized_crop":
        box, size = transforms.RandomResizedCrop.get_params(image, scale, aspect), [crop, crop]
    else:
        box, size = _zoomed_box(image, crop, scale, aspect)
    image = v2.functional.resized_crop(image, *box, size)
    mask = v2.functional.resized_crop(mask[None], *box, size, v2.InterpolationMode.NEAREST_EXACT)[0]
    if strength := config.color_jitter:
        image = v2.ColorJitter(strength, strength, strength)(image)
    if size != [crop, crop]:
        top, left = (random.randint(0, crop - side) for side in size)
        padding = (left, crop - size[1] - left, top, crop - size[0] - top)
        image, mask = F.pad(image, padding, value=_PADDING_GREY), F.pad(mask, padding, value=IGNORED)
    if random.random() < config.flip:
        image, mask = image.flip(-1), mask.flip(-1)
    return {"image": image, "mask": mask}


def _zoomed_box(
    image: Tensor, crop: int, scale: list[float], aspect: list[float]
) -> tuple[tuple[int, int, int, int], list[int]]:
    """What a crop of the zoomed image would show, and its size there. Only that part need be resized."""
    zoom = random.uniform(*scale)
    stretch = math.exp(random.uniform(*map(math.log, aspect)) / 2)
    starts, extents, size = [], [], []
    for side, factor in zip(image.shape[-2:], (zoom * stretch, zoom / stretch), strict=True):
        extents.append(min(side, max(1, round(crop / factor))))
        starts.append(random.randint(0, side - extents[-1]))
        size.append(min(crop, max(1, round(side * factor))))
    return (starts[0], starts[1], extents[0], extents[1]), size
