"""The original trainer's DeepLabV3 head."""

import torch
from torch import Tensor, nn

_SLOPE = 0.01


def _norm(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(_SLOPE, inplace=True))


def _convolution(inputs: int, outputs: int, dilation: int | None = None) -> nn.Conv2d:
    """1 x 1, or with a dilation 3 x 3."""
    layer = nn.Conv2d(inputs, outputs, 3 if dilation else 1, padding=dilation or 0, dilation=dilation or 1, bias=False)
    nn.init.xavier_normal_(layer.weight, nn.init.calculate_gain("leaky_relu", _SLOPE))
    return layer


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
