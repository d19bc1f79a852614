"""Whole-image and sliding-window inference."""

from collections.abc import Callable
from itertools import product

from torch import Tensor

from raytrain_jobs.config.image_job import BackboneSection

MOST_WHOLE_PIXELS = 2048 * 1024
AUTO_WINDOW = 768


def infer(model: Callable[[Tensor], Tensor], image: Tensor, config: BackboneSection, reduction: int = 1) -> Tensor:
    """[B, 3, H, W] to [B, C, ceil(H / reduction), ceil(W / reduction)]. Overlapping windows are averaged."""
    height, width = image.shape[-2:]
    window = config.window
    if window == "auto":
        window = AUTO_WINDOW if height * width > MOST_WHOLE_PIXELS else None
    if window is None:
        return model(image)

    # Windows are placed on the output's grid.
    rows, columns, side = (-(-length // reduction) for length in (height, width, window))
    stride = max(1, round(side * (1 - config.window_overlap)))
    total = visits = None
    for top, left in product(window_starts(rows, side, stride), window_starts(columns, side, stride)):
        down, across = (slice(start * reduction, (start + side) * reduction) for start in (top, left))
        part = model(image[..., down, across])
        if total is None or visits is None:
            total, visits = part.new_zeros(*part.shape[:2], rows, columns), part.new_zeros(rows, columns)
        total[..., top : top + side, left : left + side] += part
        visits[top : top + side, left : left + side] += 1
    return total.div_(visits)  # type: ignore[union-attr, arg-type]


def window_starts(length: int, side: int, stride: int) -> list[int]:
    """The last window is moved back to the border."""
    last = max(0, length - side)
    return [*range(0, last, stride), last]
