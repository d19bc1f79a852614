"""A view's pixels: its colours and mask, the training rays drawn from it, and pictures of rendered ones."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from raytrain_jobs.data.images import read_image
from raytrain_jobs.engine.task import Batch
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.masks import pixels_with_rays, read_silhouette, require_size, usable_pixels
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
    alpha: Tensor | None = None
    """uint8 [H * W], if it was asked for: the image's opacity, or a person's silhouette."""

    @property
    def pool_sizes(self) -> list[int]:
        return [len(self.colours if pool is None else pool) for pool in self.pools]


def _read_rgba(view: View) -> np.ndarray:
    """float32 [H, W, 4], up to 255."""
    exif = "ignore" if view.exif == "ignore" else "apply"
    stored = read_image(view.image, "RGBA", exif=exif).permute(1, 2, 0).numpy().astype(np.float32)
    require_size(view, stored, view.image)
    if view.alpha:
        require_size(view, red := read_image(view.alpha, exif=exif)[0].numpy() / 255, view.alpha)
        stored[..., 3] = 255 * np.where(red > 0.04045, ((red + 0.055) / 1.055) ** 2.4, red / 12.92)  # from sRGB
    for grey in view.clear_greys:
        stored[(stored[..., :3] == grey).all(axis=2), 3] = 0
    return stored


def load_picture(view: View, config: RenderDataConfig, with_alpha: bool = False) -> Picture:
    camera, background = scaled_camera(view, config), 255 * background_value(config)
    size = (camera.lens.width, camera.lens.height)
    stored = _read_rgba(view)
    # Onto the background before resizing: the colours of transparent pixels mean nothing.
    flattened = background + (stored[..., :3] - background) * stored[..., 3:] / 255
    resized = cv2.resize(flattened, size, interpolation=cv2.INTER_AREA)
    colours = torch.from_numpy(resized).round().to(torch.uint8).view(-1, 3)
    alpha = None
    if with_alpha:
        opacity = cv2.resize(np.ascontiguousarray(stored[..., 3]), size, interpolation=cv2.INTER_AREA)
        alpha = torch.from_numpy(opacity).round().to(torch.uint8).flatten()

    def at_scale(marked: np.ndarray) -> Tensor:
        return torch.from_numpy(cv2.resize(marked, size, interpolation=cv2.INTER_NEAREST_EXACT)).bool().flatten()

    if view.pose is None or view.mask is None:
        marked, scored = usable_pixels(view, config.reading), torch.ones(len(colours), dtype=torch.bool)
        if marked is None and not camera.lens.blind_share:
            return Picture(camera, colours, scored, [None], alpha)
        scored = scored if marked is None else at_scale(marked)
        if camera.lens.blind_share:
            scored &= torch.from_numpy(pixels_with_rays(camera.lens))
        pools = [scored]
    else:
        marked = read_silhouette(view, config.reading)
        near, far = intersect_box(*camera.all_rays(), view.pose.box)
        scored, silhouette = near < far, at_scale(marked)
        colours[~silhouette] = int(background)
        alpha = None if alpha is None else alpha * silhouette
        band = np.ones((max(1, config.boundary_band),) * 2, np.uint8)
        usable = scored & ~at_scale(cv2.dilate(marked, band) - cv2.erode(marked, band))
        pools = [usable & silhouette, usable]
    if not pools[-1].any():
        why = "the body is out of sight; check the units" if view.pose else "its masks hide it all; remove them"
        raise InputError(f"{view.image} has no usable pixel: {why}.")
    return Picture(camera, colours, scored, [pool.nonzero()[:, 0].int() for pool in pools if pool.any()], alpha)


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
