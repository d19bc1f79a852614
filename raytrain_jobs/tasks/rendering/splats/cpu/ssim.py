"""The SSIM loss, compiled. In PyTorch it would take as long on a CPU as the rasteriser does."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from raytrain_jobs.tasks.common.compiling import compiled, inner
from raytrain_jobs.tasks.common.lanes import COUNT, broadcast, load, store, total, where
from raytrain_jobs.tasks.rendering.splats.ssim import MEAN_FLOOR, SIDE, VARIANCE_FLOOR, WINDOW

_WINDOW, _LANE = WINDOW.astype(np.float32), np.arange(COUNT, dtype=np.float32)
_RIM = SIDE - 1


def ssim(image: Tensor, truth: Tensor) -> Tensor:
    return _Ssim.apply(image, truth)


class _Ssim(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, image: Tensor, truth: Tensor) -> Tensor:
        channels, height, width = image.shape
        # Whole vectors may run past a row's end, into this padding.
        padding = (0, -width % COUNT + COUNT)
        pair = tuple(F.pad(one.detach().float(), padding).contiguous().numpy() for one in (image, truth))
        slopes = np.zeros((3, channels, height + _RIM, pair[0].shape[2]), np.float32)
        count = channels * (height - _RIM) * (width - _RIM)
        total_ssim = _compare(*pair, width, slopes)
        context.saved = pair, slopes, width, count
        return torch.tensor(total_ssim / count, dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_mean: Tensor) -> tuple[Tensor, None]:
        pair, slopes, width, count = context.saved
        _spread_back(*pair, slopes, gradient := np.empty_like(pair[0]))
        return torch.from_numpy(gradient)[..., :width] * (by_mean / count), None


@inner
def _blur(values: np.ndarray, start: int, stride: int) -> Any:
    blurred = broadcast(0.0)
    for tap in range(SIDE):
        blurred += _WINDOW[tap] * load(values, start + tap * stride)
    return blurred


@compiled
def _compare(image: np.ndarray, truth: np.ndarray, width: int, slopes: np.ndarray) -> float:
    """The sum. `slopes` gets its derivatives by the image's mean, squares and products, within a rim of zeros."""
    (channels, height, stride), total_ssim = image.shape, 0.0
    moments, plane = np.zeros(4 * stride, np.float32), slopes[0].size
    for line in range(channels * (height - _RIM)):
        channel, y = divmod(line, height - _RIM)
        for x in range(0, width, COUNT):
            mean = true_mean = squares = products = broadcast(0.0)
            for tap in range(SIDE):
                place = (channel * height + y + tap) * stride + x
                own, true = load(image, place), load(truth, place)
                mean, true_mean = mean + _WINDOW[tap] * own, true_mean + _WINDOW[tap] * true
                squares += _WINDOW[tap] * (own * own + true * true)
                products += _WINDOW[tap] * (own * true)
            for number, moment in enumerate((mean, true_mean, squares, products)):
                store(moments, number * stride + x, moment)
        summed = broadcast(0.0)
        for x in range(0, width - _RIM, COUNT):
            mean, true_mean = _blur(moments, x, 1), _blur(moments, stride + x, 1)
            joint, apart = 2.0 * mean * true_mean, mean * mean + true_mean * true_mean
            a, b = joint + MEAN_FLOOR, 2.0 * _blur(moments, 3 * stride + x, 1) - joint + VARIANCE_FLOOR
            c, d = apart + MEAN_FLOOR, _blur(moments, 2 * stride + x, 1) - apart + VARIANCE_FLOOR
            scale = where(broadcast(width - _RIM - x) > load(_LANE, 0), 1.0 / (c * d), 0.0)
            value, place = a * b * scale, (channel * (height + _RIM) + y + _RIM) * stride + x + _RIM
            summed += value
            store(slopes, place, 2.0 * scale * (true_mean * (b - a) - mean * value * (d - c)))
            store(slopes, plane + place, -2.0 * value * c * scale)
            store(slopes, 2 * plane + place, 2.0 * a * scale)
        total_ssim += total(summed)
    return total_ssim


@compiled
def _spread_back(image: np.ndarray, truth: np.ndarray, slopes: np.ndarray, gradient: np.ndarray) -> None:
    channels, height, stride = image.shape
    blurred, plane = np.empty(3 * stride, np.float32), slopes[0].size
    for line in range(channels * height):
        first = (line + line // height * _RIM) * stride
        for number in range(3):
            for x in range(0, stride, COUNT):
                store(blurred, number * stride + x, _blur(slopes, number * plane + first + x, stride))
        for x in range(0, stride - COUNT, COUNT):
            place = line * stride + x
            by_own = _blur(blurred, x, 1) + _blur(blurred, stride + x, 1) * load(image, place)
            store(gradient, place, by_own + _blur(blurred, 2 * stride + x, 1) * load(truth, place))
