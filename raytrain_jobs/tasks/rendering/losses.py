"""The original's error in colour, and a regulariser against floaters."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_jobs.engine.task import named_loss, with_losses
from raytrain_jobs.tasks.rendering.volume import Traced


def image_loss(passes: list[Tensor], truth: Tensor, own: Callable[..., Any] | None) -> tuple[Tensor, dict[str, Tensor]]:
    """The colours of each pass, [N, 3], with the final one first, to their summed error and its parts."""
    errors, parts = zip(*(named_loss((own or F.mse_loss)(colours, truth)) for colours in passes), strict=True)
    return torch.stack(errors).sum(), with_losses(dict(zip(("img_loss", "img_loss0"), errors, strict=False)), parts[0])


def spread(traced: Traced) -> Tensor:
    """The mean over rays of sum(w_i w_j |t_i - t_j|), which is least when a ray's weight is in one place."""
    moments = traced.weights * traced.depths
    return 2 * (moments * traced.weights.cumsum(1) - traced.weights * moments.cumsum(1)).sum(1).mean()
