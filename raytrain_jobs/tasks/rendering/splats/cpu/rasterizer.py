"""The compiled rasteriser, as one operation with a gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from raytrain_jobs.tasks.rendering.splats.cpu.compositing import blend, blend_backward, list_by_tile
from raytrain_jobs.tasks.rendering.splats.cpu.projection import BLUE, DEPTH, packed, project, project_backward
from raytrain_jobs.tasks.rendering.splats.cpu.threads import in_threads
from raytrain_jobs.tasks.rendering.splats.gaussians import Frustum, Gaussians


def rasterize(gaussians: Gaussians, frustum: Frustum) -> Tensor:
    return _Rasterize.apply(frustum, *gaussians)


def _as_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float32)


def _as_tables(tensors: Sequence[Tensor]) -> tuple[np.ndarray, ...]:
    return tuple(_as_array(tensor.unsqueeze(-1).flatten(1)) for tensor in tensors)


def _by_depth(ellipses: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Positive floats sort as their bits do. With the index below those, NumPy's vectorised sort is a stable one."""
    keys = ellipses[shown, DEPTH].view(np.int32).astype(np.int64) << 32 | shown
    return np.sort(keys) & 0xFFFFFFFF


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, view: Frustum, *gaussians: Tensor) -> Tensor:
        count, image = len(gaussians[0]), torch.empty(5, view.height, view.width)
        ellipses, boxes = np.empty((count, DEPTH + 1), np.float32), np.zeros((count, 4), np.int32)
        in_threads(project, packed(view), _as_tables(gaussians), ellipses, boxes)
        shown = np.flatnonzero(boxes[:, 2])
        starts, entries, first_slots = list_by_tile(_by_depth(ellipses, shown), boxes, view.width, view.height)
        # Dealt out from the fullest, the tiles give each thread about the same work.
        lists = (np.argsort(-np.diff(starts)), starts, entries, ellipses, boxes)
        in_threads(blend, *lists, image.numpy())
        context.saved = view, lists, shown, first_slots
        context.save_for_backward(image, *gaussians)
        return image

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_image: Tensor) -> tuple[Tensor | None, ...]:
        (image, *gaussians), (view, lists, shown, first_slots) = context.saved_tensors, context.saved
        slots = np.zeros((first_slots[-1] + 1, BLUE + 1), np.float32)  # one more, as whole vectors are read
        in_threads(blend_backward, *lists, (_as_array(image), _as_array(by_image)), slots)
        gradients = [torch.zeros(tensor.shape) for tensor in gaussians]
        tables = _as_tables(gaussians), lists[3], shown, first_slots, slots, _as_tables(gradients)
        in_threads(project_backward, packed(view), *tables)
        return None, *gradients
