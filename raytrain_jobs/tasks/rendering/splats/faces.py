"""Splats need a pinhole. Any other lens is resampled from the pictures of one pinhole, or of a cube's faces."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_jobs.tasks.rendering.lenses import Lens

_MOST_PIXELS_OFF = 0.05
_STEEPEST = 1.5  # the slope of a ray, up to which one pinhole will do
_RIGHT, _DOWN, _AHEAD = np.eye(3)
_SIDES = ((_AHEAD, _DOWN), (-_AHEAD, _DOWN), (_RIGHT, _DOWN), (-_RIGHT, _DOWN), (_DOWN, _AHEAD), (-_DOWN, _AHEAD))
_TURNS = np.array([[np.cross(down, ahead), down, ahead] for ahead, down in _SIDES])


@dataclass(frozen=True)
class Face:
    pinhole: Lens
    turn: np.ndarray
    """From the camera's axes to this face's."""
    pixels: Tensor | None
    """Those of the lens that it serves; None is all."""
    places: Tensor
    """[1, 1, pixels, 2]: where they lie in its picture, from -1 to 1."""
    stretch: Tensor | None
    """From its depths to a wide lens's distances."""


def through_lens(lens: Lens, draw: Callable[[Lens, np.ndarray], Tensor]) -> Tensor:
    """`draw` gives [5, H, W] for a pinhole that is turned against the camera, with depth last."""
    if (faces := faces_of(lens)) is None:
        return draw(lens, np.eye(3))
    whole = None
    for face in faces:
        picture = draw(face.pinhole, face.turn)
        places = face.places.to(picture, non_blocking=True)
        part = F.grid_sample(picture[None], places, padding_mode="border", align_corners=False)[0, :, 0]
        if face.stretch is not None:
            part = torch.cat([part[:4], part[4:] * face.stretch.to(part, non_blocking=True)])
        if face.pixels is None:
            return part.unflatten(1, (lens.height, lens.width))
        whole = part.new_zeros(5, lens.height * lens.width) if whole is None else whole
        whole = whole.index_copy(1, face.pixels.to(part.device, non_blocking=True), part)
    return torch.zeros(5, lens.height, lens.width) if whole is None else whole.unflatten(1, (lens.height, lens.width))


def is_pinhole(lens: Lens) -> bool:
    plain = replace(lens, skew=0.0, distortion=(), fisheye=False, model="")
    if lens.is_wide or lens.blind_share:
        return False
    own, ideal = (one.directions(lens.probes()) for one in (lens, plain))
    return bool((abs(own - ideal) * lens.fx < _MOST_PIXELS_OFF).all())


@lru_cache(maxsize=256)  # a COLMAP model may have a lens for each image
def faces_of(lens: Lens) -> list[Face] | None:
    """None for a lens that is a pinhole, or as good as one."""
    if is_pinhole(lens):
        return None
    rays = lens.directions(np.arange(lens.width * lens.height))
    has_ray = np.isfinite(rays).all(axis=1)
    is_narrow = (abs(rays[has_ray, :2]).max(axis=1) < _STEEPEST * rays[has_ray, 2]).all()
    sides = np.where(has_ray, 0 if is_narrow else (rays @ _TURNS[:, 2].T).argmax(axis=1), -1)
    return [_face(lens, rays, _TURNS[side], np.flatnonzero(sides == side)) for side in np.unique(sides[has_ray])]


def _face(lens: Lens, rays: np.ndarray, turn: np.ndarray, pixels: np.ndarray) -> Face:
    local = rays[pixels] @ turn.T
    # The pixels line up at the centre, where resampling then blurs nothing.
    places = local[:, :2] / local[:, 2:] * (lens.fx, lens.fy) + (lens.cx, lens.cy)
    corner = np.floor(places.min(axis=0))
    size = np.ceil(places.max(axis=0)) - corner + 1
    pinhole = Lens(int(size[0]), int(size[1]), lens.fx, lens.fy, lens.cx - corner[0], lens.cy - corner[1])
    grid = torch.from_numpy((places - corner + 0.5) / size * 2 - 1).float()[None, None]
    stretch = torch.from_numpy(1 / local[:, 2]).float() if (local[:, 2] != 1).any() else None
    return Face(pinhole, turn, None if len(pixels) == len(rays) else torch.from_numpy(pixels), grid, stretch)
