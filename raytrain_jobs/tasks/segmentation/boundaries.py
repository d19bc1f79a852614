"""Boundary IoU (Cheng et al., 2021): the IoU of the bands that lie just inside each class's outline."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_jobs.tasks.segmentation.masks import IGNORED

_BAND_SHARE_OF_DIAGONAL = 0.02


def interior(labels: Tensor, distance: int) -> Tensor:
    """[..., H, W]: whether the square that reaches this far around a pixel has only its class, and is in the image.

    It erodes all classes at once, at a cost that does not grow with the distance.
    """
    for _ in range(2):  # rows, and then columns
        padded, length = F.pad(labels, (distance, distance), value=IGNORED), labels.shape[-1]
        run_numbers = (padded != padded.roll(1, -1)).cumsum(-1, dtype=torch.int32)
        labels = labels.masked_fill(run_numbers[..., :length] != run_numbers[..., -length:], IGNORED).mT
    return labels != IGNORED


def boundary_counts(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """From two [B, H, W] to [2, classes]: the pixels in both bands, and those in either."""
    distance = max(1, round(_BAND_SHARE_OF_DIAGONAL * math.hypot(*labels.shape[-2:])))
    both = torch.stack([labels, predictions.to(labels.dtype).masked_fill(labels == IGNORED, IGNORED)])
    true, predicted = both.masked_fill(interior(both, distance), IGNORED)

    def count(band: Tensor) -> Tensor:
        cells = band.flatten().long() - IGNORED
        return cells.new_zeros(class_count + 1).scatter_add_(0, cells, torch.ones_like(cells))[1:]

    shared = count(true.masked_fill(true != predicted, IGNORED))
    return torch.stack([shared, count(true) + count(predicted) - shared])
