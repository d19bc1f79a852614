"""Checks a data set, loads its views at the job's scale, and draws training rays from them."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import cv2
import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from raytrain_jobs.engine.task import Batch
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.records import Layout, View
from raytrain_jobs.tasks.rendering.volume import intersect_box
from raytrain_jobs.vision.images import opened, read_image

log = logging.getLogger(__name__)


def pick_views(layout: Layout, split: str, config: Data) -> list[View]:
    if split == "all":
        return [view for views in layout.splits.values() for view in views]
    if split == "test" and not layout.splits.get("test"):
        log.warning("The data has no test views, so these are the held-out views that picked the best weights.")
        split = "val"
    if not layout.splits.get(split):
        raise InputError(f"{config.root} has no {split} views with images; add some, or check the listed paths.")
    return layout.splits[split]


def background_value(config: Data) -> float:
    return 1.0 if config.background == "white" else 0.0


def scaled_camera(view: View, config: Data) -> Camera:
    return replace(view.camera, lens=view.camera.lens.scaled(config.scale))


@dataclass(frozen=True)
class Picture:
    camera: Camera
    colours: Tensor
    """uint8 [H * W, 3]"""
    scored: Tensor
    """bool [H * W]: what is not masked out of a scene, or the pixels whose rays hit a person's box."""
    pools: list[Tensor | None]
    """Lists of pixels to train on: a person's silhouette, if it shows, and then all usable ones. None is all."""


def read_silhouette(view: View) -> np.ndarray:
    with opened(cast(Path, view.mask)) as file:
        values = np.atleast_3d(np.array(ImageOps.exif_transpose(file), np.int32))
    marked = np.sign(values[..., : 1 if values.shape[2] < 3 else 3].max(axis=2)).astype(np.uint8)  # without alpha
    _require_size(view, marked, view.mask)
    return marked


def _require_size(view: View, values: np.ndarray, path: object) -> None:
    lens, (height, width) = view.camera.lens, values.shape[:2]
    if (width, height) != (lens.width, lens.height):
        raise InputError(f"{path} is {width} x {height}, but its camera is {lens.width} x {lens.height}; resize it.")


def load_picture(view: View, config: Data) -> Picture:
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
        why = (
            "the body is out of this camera's sight; check the units"
            if view.pose
            else "its mask is all black; remove it"
        )
        raise InputError(f"{view.image} has no usable pixel: {why}.")
    return Picture(camera, colours, scored, [pool.nonzero()[:, 0].int() for pool in pools if pool.any()])


def draw_rays(view: View, picture: Picture, ray_count: int, config: Data) -> Batch:
    draws, on_person = [], round(ray_count * config.silhouette_share)
    counts = [on_person, ray_count - on_person] if len(picture.pools) == 2 else [ray_count]
    for count, pool in zip(counts, picture.pools, strict=True):
        drawn = torch.randint(len(picture.colours if pool is None else pool), (count,))
        draws.append(drawn if pool is None else pool[drawn].long())
    pixels = torch.cat(draws)
    origins, directions = picture.camera.rays(pixels)
    meta = {"pose": view.pose, "view": view.name}
    return {"origins": origins, "directions": directions, "colours": picture.colours[pixels] / 255, "meta": meta}


def whole_view(view: View, config: Data) -> Batch:
    picture = load_picture(view, config)
    meta = {"pose": view.pose, "camera": picture.camera}
    return {"colours": picture.colours / 255, "scored": picture.scored, "meta": meta}
