"""What every rasteriser takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_ALPHA, MOST_ALPHA = 1 / 255, 0.999
LEAST_LIGHT = 1e-4
"""A pixel is finished at the Gaussian that would leave it no more transmittance than this."""
SH_0 = 0.28209479177387814
"""The constant spherical harmonic."""


class Gaussians(NamedTuple):
    """Before their activations, as they are trained and as a PLY file holds them."""

    means: Tensor
    """[N, 3]"""
    scales: Tensor
    """[N, 3], logarithms."""
    rotations: Tensor
    """[N, 4], quaternions wxyz of any length."""
    opacities: Tensor
    """[N], logits."""
    colours: Tensor
    """[N, 3], the coefficients of the constant harmonic."""
    harmonics: Tensor
    """[N, (degree + 1)² - 1, 3], those of the others."""


@dataclass(frozen=True)
class Frustum:
    """A pinhole camera, with the settings of the rasteriser. Pixel centres are integers."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    rotation: np.ndarray
    translation: np.ndarray
    near: float = 0.01
    dilation: float = 0.3
    """Added to the variance of each projected Gaussian, in square pixels."""
    antialias: bool = False
    degree: int = 0
    """Of the highest harmonics in use."""

    @property
    def slope_limits(self) -> tuple[float, float, float, float]:
        """The least and most x / z, then y / z, at which the projection is linearised: 1.3 times the view."""
        left, top = self.cx + 0.5 + 0.15 * self.width, self.cy + 0.5 + 0.15 * self.height
        return -left / self.fx, (1.3 * self.width - left) / self.fx, -top / self.fy, (1.3 * self.height - top) / self.fy


Rasterizer = Callable[[Gaussians, Frustum], Tensor]
"""It gives [5, H, W]: the weighted sums of red, green, blue, one (the opacity) and depth. Depth has no gradient."""


def rotation_matrices(quaternions: Tensor) -> Tensor:
    """[N, 4] to [N, 3, 3]."""
    w, x, y, z = F.normalize(quaternions, dim=1).unbind(1)
    halves = [0.5 - y * y - z * z, x * y - w * z, x * z + w * y]
    halves += [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x]
    halves += [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y]
    return 2 * torch.stack(halves, dim=1).view(-1, 3, 3)
