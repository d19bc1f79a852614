"""The original's training augmentation."""

import random

import torch
from torchvision.transforms import v2

from raytrain_jobs.engine.task import Batch
from raytrain_jobs.tasks.counting.config import Augment


def augment(sample: Batch, config: Augment) -> Batch:
    image, points, crop = sample["image"], sample["points"], config.crop
    height, width = image.shape[-2:]
    # Cutting the largest square out of a small image is the same as enlarging the image first.
    side = max(1, min(int(crop * random.uniform(*config.scale)), height, width))
    reach = round(config.overshoot * side)
    top, left = (min(max(random.randint(-reach, room + reach), 0), room) for room in (height - side, width - side))
    image = v2.functional.resized_crop(image, top, left, side, side, [crop, crop], v2.InterpolationMode.BICUBIC)
    points = points - torch.tensor([left, top])
    points = points[((points >= 0) & (points < side)).all(dim=1)] * (crop / side)

    if random.random() < config.flip:
        image, points = image.flip(-1), torch.stack([crop - points[:, 0], points[:, 1]], dim=1)
    if random.random() < config.color_jitter_probability and (strength := config.color_jitter):
        image = v2.ColorJitter(strength, strength, strength)(image)
    if random.random() < config.blur_probability:
        image = v2.GaussianBlur(5, (0.1, 5.0))(image)
    if random.random() < config.noise_probability:
        draws = torch.rand(image.shape)
        image = image.masked_fill(draws < config.noise, 255).masked_fill(draws >= 1 - config.noise, 0)
    return {"image": image, "points": points}
