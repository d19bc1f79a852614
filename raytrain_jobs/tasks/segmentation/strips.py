"""The logits of a large image, a few rows at a time, so that they are never whole in memory."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from raytrain_jobs.inference.tiling import MOST_WHOLE_PIXELS, STRIP_ROWS, ReadRows, infer_strips
from raytrain_jobs.models.backbones import resize
from raytrain_jobs.tasks.segmentation.config import SegModelConfig
from raytrain_jobs.tasks.segmentation.model import infer_logits


def logit_strips(model: nn.Module, images: Tensor, config: SegModelConfig) -> Iterator[tuple[int, Tensor]]:
    """`infer_logits`, with the number of each strip's first row. A strip holds until the next."""
    size, views = images.shape[-2:], list(product(config.scales, [[], [3]] if config.flip else [[]]))
    if config.window is None or size.numel() <= MOST_WHOLE_PIXELS:
        yield 0, infer_logits(model, images, config)
    elif views == [(1.0, [])]:
        yield from infer_strips(model, lambda top, end: images[..., top:end, :], size, config)
    else:
        readers = [_view(model, images, config, scale, axes) for scale, axes in views]
        for top in range(0, size[0], STRIP_ROWS):
            total = torch.zeros((), device=images.device)
            for read in readers:
                total = read(top, min(size[0], top + STRIP_ROWS)).softmax(dim=1).add_(total)
            yield top, total.div_(len(views)).clamp_(min=1e-30).log_()


def _view(model: nn.Module, images: Tensor, config: SegModelConfig, scale: float, axes: list[int]) -> ReadRows:
    """The logits of the resized and mirrored images, brought back to the images' own pixels."""
    size = images.shape[-2:]
    scaled = tuple(max(1, round(side * scale)) for side in size)
    inputs = partial(_resized_rows, lambda top, end: images[..., top:end, :].float(), size[0], scaled)
    logits = _RollingRows(infer_strips(model, lambda top, end: inputs(top, end).flip(axes), scaled, config))
    return partial(_resized_rows, lambda top, end: logits.read(top, end).flip(axes), scaled[0], size)


def _resized_rows(read: ReadRows, height: int, size: tuple[int, ...], top: int, end: int) -> Tensor:
    """Those rows of the bilinear resize to `size` of something with `height` rows."""
    places = ((torch.arange(top, end) + 0.5) * (height / size[0]) - 0.5).clamp(0, height - 1)
    above, first = places.long(), int(places[0])
    below = (above + 1).clamp(max=height - 1)
    rows = read(first, int(below[-1]) + 1)
    rows = resize(rows, (rows.shape[-2], size[1]))
    return rows[..., above - first, :].lerp_(rows[..., below - first, :], (places - above)[:, None].to(rows.device))


class _RollingRows:
    """Strips as rows, for reads that never go back."""

    def __init__(self, strips: Iterator[tuple[int, Tensor]]) -> None:
        self._strips, self._top, self._rows = strips, 0, next(strips)[1].clone()

    def read(self, top: int, end: int) -> Tensor:
        while self._top + self._rows.shape[-2] < end:
            passed = min(top - self._top, self._rows.shape[-2])
            self._top, self._rows = (
                self._top + passed,
                torch.cat([self._rows[..., passed:, :], next(self._strips)[1]], -2),
            )
        return self._rows[..., top - self._top : end - self._top, :]
