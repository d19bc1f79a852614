"""Whole-image and sliding-window inference."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from raytrain_jobs.config.image_job import BackboneSection

MOST_WHOLE_PIXELS = 2048 * 1024
AUTO_WINDOW = 768
STRIP_ROWS = 64
Model = Callable[[Tensor], Tensor]
ReadRows = Callable[[int, int], Tensor]
"""From a first row and an end, to [B, C, rows, W]."""


def window_for(size: tuple[int, ...], config: BackboneSection) -> int | None:
    if config.window == "auto":
        return AUTO_WINDOW if size[0] * size[1] > MOST_WHOLE_PIXELS else None
    return config.window


def infer(model: Model, image: Tensor, config: BackboneSection, reduction: int = 1) -> Tensor:
    """[B, 3, H, W] to [B, C, ceil(H / reduction), ceil(W / reduction)]. Overlapping windows are averaged."""
    if window_for(size := image.shape[-2:], config) is None:
        return model(image)
    whole: Any = None
    for top, strip in infer_strips(model, lambda top, end: image[..., top:end, :], size, config, reduction):
        whole = strip.new_empty(*strip.shape[:2], -(-size[0] // reduction), strip.shape[-1]) if top == 0 else whole
        whole[..., top : top + strip.shape[-2], :] = strip
    return whole


def infer_strips(
    model: Model, read: ReadRows, size: tuple[int, ...], config: BackboneSection, reduction: int = 1
) -> Iterator[tuple[int, Tensor]]:
    """`infer`'s result, a few rows at a time, each with the number of its first. A strip holds until the next.

    Only one row of windows is in memory.
    """
    if (window := window_for(size, config)) is None:
        yield 0, model(read(0, size[0]))
        return
    # Windows are placed on the output's grid.
    rows, columns, side = (-(-length // reduction) for length in (*size, window))
    stride = max(1, round(side * (1 - config.window_overlap)))
    tops, height = window_starts(rows, side, stride), min(side, rows)
    total: Any = None
    for top, following in zip(tops, [*tops[1:], rows], strict=True):
        band = read(top * reduction, min(size[0], (top + side) * reduction))
        for left in window_starts(columns, side, stride):
            part = model(band[..., left * reduction : (left + side) * reduction])
            if total is None:
                total, visits = part.new_zeros(*part.shape[:2], height, columns), part.new_zeros(height, columns)
            total[..., left : left + side] += part
            visits[:, left : left + side] += 1
        done = following - top  # no later window reaches these rows
        for first in range(0, done, STRIP_ROWS):
            strip = slice(first, min(done, first + STRIP_ROWS))
            yield top + first, total[..., strip, :].div_(visits[strip])
        for plane in (*total.flatten(0, 1), visits):
            plane[: height - done] = plane[done:].clone()
            plane[height - done :] = 0


def window_starts(length: int, side: int, stride: int) -> list[int]:
    """The last window is moved back to the border."""
    last = max(0, length - side)
    return [*range(0, last, stride), last]
