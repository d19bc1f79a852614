"""A field, with what is needed to turn it into pictures."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_jobs.engine.transfers import to_device
from raytrain_jobs.models.backbones import own_module
from raytrain_jobs.tasks.rendering.cameras import Camera, focus_of, rays_to_ndc
from raytrain_jobs.tasks.rendering.config import Grid, NeuralBody, RenderingJob
from raytrain_jobs.tasks.rendering.fields.base import RadianceField, take_stored_shapes
from raytrain_jobs.tasks.rendering.fields.body import NeuralBodyField
from raytrain_jobs.tasks.rendering.fields.grid import VoxelGrid
from raytrain_jobs.tasks.rendering.fields.nerf import NerfField
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.views import Pose, View, background_value, scaled_camera
from raytrain_jobs.tasks.rendering.volume import composite, intersect_box

_WIDEST_GAP = math.radians(130)
_RAYS_AT_ONCE = 2**18


class Renderer(nn.Module):
    """The rendering task's model: a radiance field, and the volume rendering of rays through it."""

    warp: Tensor | None

    def __init__(self, job: RenderingJob, views: list[View], depth: float | None = None) -> None:
        """Without views, the sizes that depend on them come with the weights that are loaded next."""
        super().__init__()
        self.background, self._chunk = background_value(job.data), job.model.chunk
        self._supersampling = job.model.supersampling
        poses = list({view.pose.frame: view.pose for view in views if view.pose}.values())
        self.field = _build_field(job, poses)
        self.register_buffer("warp", torch.tensor(job.data.warp) if job.data.warp else None, persistent=False)
        self.rig = Rig()
        if views:
            cameras = [scaled_camera(view, job.data) for view in views]
            bodies = poses if isinstance(job.model, NeuralBody) else []
            self.rig.remember(cameras, depth if job.data.warp else None, bodies)

    def in_field(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """World rays in the field's own space."""
        return (origins, directions) if self.warp is None else rays_to_ndc(self.warp, origins, directions)

    def render_rays(self, origins: Tensor, directions: Tensor, posed: Any) -> dict[str, Tensor]:
        return composite(self.field.trace(origins, directions, posed)[-1], self.background)

    def render_view(self, camera: Camera, pose: Pose | None) -> dict[str, Tensor]:
        """Maps by pixel, [H * W, ...]."""
        lens, side = camera.lens, self._supersampling
        maps = self._render_pixels(replace(camera, lens=lens.resized(lens.width * side, lens.height * side)), pose)
        blocks = (lens.height, side, lens.width, side)
        return {name: values.unflatten(0, blocks).mean(dim=(1, 3)).flatten(0, 1) for name, values in maps.items()}

    def _render_pixels(self, camera: Camera, pose: Pose | None) -> dict[str, Tensor]:
        """Only one chunk's samples exist at a time."""
        posed, device, count = self.field.pose(pose), self.rig.optics.device, camera.lens.width * camera.lens.height
        colours = torch.full((count, 3), self.background, device=device)
        maps = {"rgb_map": colours} | {name: colours.new_zeros(count) for name in ("acc_map", "depth_map", "disp_map")}
        for start in range(0, count, _RAYS_AT_ONCE):
            rays = camera.rays(torch.arange(start, min(start + _RAYS_AT_ONCE, count)))
            origins, directions = self.in_field(*to_device(rays, device))
            near, far = intersect_box(origins, directions, self.field.bounds(posed))
            hits = (near < far).nonzero()[:, 0]
            for chunk in hits.split(self._chunk) if len(hits) else ():
                for name, values in self.render_rays(origins[chunk], directions[chunk], posed).items():
                    maps[name][start + chunk] = values
        return maps


def _build_field(job: RenderingJob, poses: list[Pose]) -> RadianceField:
    if isinstance(job.model, NeuralBody):
        vertices, frames = (poses[0].vertices, poses[-1].frame + 1) if poses else (torch.zeros(1, 3), 1)
        return NeuralBodyField(job.model, vertices, frames)
    corners = np.array(job.data.box) - (0 if job.data.warp else job.data.shift)
    box, near = torch.from_numpy(corners).float(), cast(float, job.data.near)
    if isinstance(job.model, Grid):
        return VoxelGrid(job.model, box, near)
    return NerfField(job.model, box, near, partial(own_module, job) if job.model.factory else None)


class Rig(nn.Module):
    """What a run remembers of its training cameras and poses, so that it can render without them."""

    optics: Tensor
    """Width, height and focal length."""
    axes: Tensor
    """Rows: the focus; the way from it to the orbit's centre; two radii at right angles."""
    sweep: Tensor
    """The angle around the focus that the cameras cover."""
    bodies: Tensor
    """For each frame of a person: three rows of rotation, one of translation, and the vertices."""

    def __init__(self) -> None:
        super().__init__()
        for name, shape in (("optics", (3,)), ("axes", (4, 3)), ("sweep", ()), ("bodies", (0, 4, 3))):
            self.register_buffer(name, torch.zeros(shape))
        self.register_load_state_dict_pre_hook(take_stored_shapes)

    def poses(self) -> list[Pose | None]:
        """Of each frame. A still scene has one moment."""
        return [Pose(frame, rows[4:], rows[:3], rows[3]) for frame, rows in enumerate(self.bodies.cpu())] or [None]

    def remember(self, cameras: list[Camera], depth: float | None, poses: list[Pose]) -> None:
        """Cameras that face one way look at no one point, so the scene's `depth` gives the focus."""
        if poses:
            self.bodies = torch.stack([torch.cat([p.rotation, p.translation[None], p.vertices]) for p in poses])
        focus = np.mean([c.origin + depth * c.rotation[2] for c in cameras], axis=0) if depth else focus_of(cameras)[0]
        up = _unit(-np.mean([camera.rotation[1] for camera in cameras], axis=0) - 1e-3 * cameras[0].rotation[1])
        offsets = np.array([camera.origin for camera in cameras]) - focus
        heights = offsets @ up
        level = offsets - heights[:, None] * up
        radius = float(np.median(np.linalg.norm(level, axis=1)))
        ahead = _unit(np.cross(up, np.eye(3)[np.abs(up).argmin()]))
        # The orbit starts in the middle of the cameras, opposite the widest gap between them.
        angles = np.sort(np.arctan2(level @ np.cross(up, ahead), level @ ahead))
        gaps = np.diff(angles, append=angles[0] + 2 * math.pi)
        middle = angles[gaps.argmax()] + gaps.max() / 2 + math.pi
        start = math.cos(middle) * ahead + math.sin(middle) * np.cross(up, ahead)
        lens = cameras[0].lens
        self.optics.copy_(torch.tensor([lens.width, lens.height, lens.fx]))
        axes = np.array([focus, np.median(heights) * up, radius * start, radius * np.cross(up, start)])
        self.axes.copy_(torch.tensor(axes))
        self.sweep.fill_(2 * math.pi - (gaps.max() if gaps.max() > _WIDEST_GAP else 0))

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return round(float(self.optics[0])), round(float(self.optics[1]))

    def orbit(self, count: int) -> Iterator[Camera]:
        """All the way round, or to and fro where the cameras saw only one side."""
        focus, rise, first, second = self.axes.cpu().double().numpy()
        (width, height), focal, sweep = self.size, float(self.optics[2]), float(self.sweep)
        lens, up = Lens(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2), np.cross(first, second)
        for turn in np.arange(count) * 2 * math.pi / count:
            angle = turn if sweep > 2 * math.pi - _WIDEST_GAP / 2 else sweep / 2 * math.sin(turn)
            origin = focus + rise + math.cos(angle) * first + math.sin(angle) * second
            forward = _unit(focus - origin)
            right = _unit(np.cross(forward, up))
            rotation = np.array([right, np.cross(forward, right), forward])
            yield Camera(lens, rotation, -rotation @ origin)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
