"""SSIM as a training loss: a Gaussian window, over the places where all of it is inside the picture."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_jobs.engine.kernels import full_float32
from raytrain_jobs.engine.transfers import constant

SIDE = 11
_BELL = np.exp(-0.5 * ((np.arange(SIDE) - SIDE // 2) / 1.5) ** 2)
WINDOW = _BELL / _BELL.sum()
MEAN_FLOOR, VARIANCE_FLOOR = 0.01**2, 0.03**2


def ssim(image: Tensor, truth: Tensor) -> Tensor:
    """Of two pictures, [C, H, W]."""
    moments, window = torch.cat([image, truth, image * image + truth * truth, image * truth]), WINDOW.tolist()
    kernel = constant([[window]] * len(moments), image)
    with full_float32(image.device):  # the variances are small differences
        for along in (kernel[..., None], kernel[:, :, None]):
            moments = F.conv2d(moments, along, groups=len(moments))
    mean, true_mean, squares, products = moments.chunk(4)
    joint, apart = 2 * mean * true_mean, mean * mean + true_mean * true_mean
    likeness = (joint + MEAN_FLOOR) * (2 * products - joint + VARIANCE_FLOOR)
    return (likeness / ((apart + MEAN_FLOOR) * (squares - apart + VARIANCE_FLOOR))).mean()
