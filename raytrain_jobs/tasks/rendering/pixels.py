"""A view's pixels: its colours and mask, the training rays drawn from it, and pictures of rendered ones."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import cv2
import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from raytrain_jobs.data.images import opened, read_image
from raytrain_jobs.engine.task import Batch
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, Lens
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.views import View, background_value, scaled_camera
from raytrain_jobs.tasks.rendering.volume import intersect_box


@dataclass(frozen=True)
class Picture:
    camera: Camera
    colours: Tensor
    """uint8 [H * W, 3]"""
    scored: Tensor
    """bool [H * W]: what is not masked out of a scene, or the pixels whose rays hit a person's box."""
    pools: list[Tensor | None]
    """Lists of pixels to train on: a person's silhouette, if it shows, and then all usable ones. None is all."""

    @property
    def pool_sizes(self) -> list[int]:
        return [len(self.colours if pool is None else pool) for pool in self.pools]


def read_silhouette(view: View) -> np.ndarray:
    with opened(cast(Path, view.mask)) as file:
        values = np.atleast_3d(np.array(ImageOps.exif_transpose(file), np.int32))
    marked = np.sign(values[..., : 1 if values.shape[2] < 3 else 3].max(axis=2)).astype(np.uint8)  # without alpha
    _require_size(view, marked, view.mask)
    return marked


def in_silhouette(view: View) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from world points, [N, 3], to which are in the view's sight, and which in or near its mask."""
    marked = cv2.dilate(read_silhouette(view), np.ones((5, 5), np.uint8))

    def locate(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns, rows = view.camera.project(points).round().clip(-1, 2**20).astype(int).T
        in_sight = (rows >= 0) & (rows < marked.shape[0]) & (columns >= 0) & (columns < marked.shape[1])
        return in_sight, in_sight & (marked[rows * in_sight, columns * in_sight] > 0)

    return locate


def _require_size(view: View, values: np.ndarray, path: object) -> None:
    lens, (height, width) = view.camera.lens, values.shape[:2]
    if (width, height) != (lens.width, lens.height):
        raise InputError(f"{path} is {width} x {height}, but its camera is {lens.width} x {lens.height}; resize it.")


def load_picture(view: View, config: RenderDataConfig) -> Picture:
    camera, background = scaled_camera(view, config), 255 * background_value(config)
    size = (camera.lens.width, camera.lens.height)
    stored = read_image(view.image, "RGBA").permute(1, 2, 0).numpy().astype(np.float32)
    _require_size(view, stored, view.image)
    # Onto the background before resizing: the colours of transparent pixels mean nothing.
    flattened = background + (stored[..., :3] - background) * stored[..., 3:] / 255
    resized = cv2.resize(flattened, size, interpolation=cv2.INTER_AREA)
    colours = torch.from_numpy(resized).round().to(torch.uint8).view(-1, 3)

    def at_scale(marked: np.ndarray) -> Tensor:
        return torch.from_numpy(cv2.resize(marked, size, interpolation=cv2.INTER_NEAREST_EXACT)).bool().flatten()

    if view.mask is None:
        return Picture(camera, colours, torch.ones(len(colours), dtype=torch.bool), [None])
    marked = read_silhouette(view)
    if view.pose is None:
        scored = at_scale(marked)
        pools = [scored]
    else:
        near, far = intersect_box(*camera.all_rays(), view.pose.box)
        scored, silhouette = near < far, at_scale(marked)
        colours[~silhouette] = int(background)
        band = np.ones((max(1, config.boundary_band),) * 2, np.uint8)
        usable = scored & ~at_scale(cv2.dilate(marked, band) - cv2.erode(marked, band))
        pools = [usable & silhouette, usable]
    if not pools[-1].any():
        why = "the body is out of sight; check the units" if view.pose else "its mask is all black; remove it"
        raise InputError(f"{view.image} has no usable pixel: {why}.")
    return Picture(camera, colours, scored, [pool.nonzero()[:, 0].int() for pool in pools if pool.any()])


def draw_places(pool_sizes: list[int], ray_count: int, config: RenderDataConfig) -> list[Tensor]:
    """Random places in each of a picture's pools."""
    on_person = round(ray_count * config.silhouette_share)
    counts = [on_person, ray_count - on_person] if len(pool_sizes) == 2 else [ray_count]
    return [torch.randint(size, (count,)) for size, count in zip(pool_sizes, counts, strict=True)]


def draw_rays(view: View, picture: Picture, ray_count: int, config: RenderDataConfig) -> Batch:
    """Random pixels of one view: `origins`, `directions` and `colours`, each [rays, 3]."""
    places = zip(draw_places(picture.pool_sizes, ray_count, config), picture.pools, strict=True)
    draws = [drawn if pool is None else pool[drawn].long() for drawn, pool in places]
    pixels = torch.cat(draws)
    origins, directions = picture.camera.rays(pixels)
    meta = {"pose": view.pose, "view": view.name}
    return {"origins": origins, "directions": directions, "colours": picture.colours[pixels] / 255, "meta": meta}


def whole_view(view: View, config: RenderDataConfig) -> Batch:
    """Every pixel of a view: `colours` [H * W, 3] and `scored` [H * W]."""
    picture = load_picture(view, config)
    meta = {"pose": view.pose, "camera": picture.camera}
    return {"colours": picture.colours / 255, "scored": picture.scored, "meta": meta}


def colour_picture(colours: Tensor, width: int) -> Tensor:
    """From [H * W, 3] in 0..1."""
    return (colours.detach().nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8).view(-1, width, 3).permute(2, 0, 1)


def depth_picture(maps: dict[str, Tensor], lens: Lens) -> Tensor:
    """Near is bright, and empty space black."""
    opacity = maps["acc_map"]
    depth = maps["depth_map"] / opacity.clamp(min=1e-6)
    solid = depth[opacity > 0.5]
    nearest, farthest = (solid.min(), solid.max()) if len(solid) else (depth.min(), depth.max())
    shade = opacity * (1 - 0.85 * (depth - nearest) / (farthest - nearest + 1e-6))
    return colour_picture(shade[:, None].expand(-1, 3), lens.width)


def ray_swatches(rendered: Tensor, truth: Tensor) -> Tensor:
    """Up to 1,024 training rays by brightness: true colours on the left, and rendered ones on the right."""
    side = min(32, int(len(truth) ** 0.5))
    order = truth[: side**2].sum(1).argsort()
    return torch.cat([colour_picture(colours[order], side) for colours in (truth, rendered)], dim=2)
