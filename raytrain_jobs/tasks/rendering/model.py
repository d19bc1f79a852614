"""A field, with what is needed to turn it into pictures."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_jobs.engine.transfers import to_device
from raytrain_jobs.models.backbones import own_module
from raytrain_jobs.tasks.rendering.cameras import Camera, rays_to_ndc
from raytrain_jobs.tasks.rendering.config import FieldSection, Grid, Nerf, NeuralBody, RenderingJob
from raytrain_jobs.tasks.rendering.fields.base import RadianceField
from raytrain_jobs.tasks.rendering.fields.body import NeuralBodyField
from raytrain_jobs.tasks.rendering.fields.grid import VoxelGrid
from raytrain_jobs.tasks.rendering.fields.nerf import NerfField
from raytrain_jobs.tasks.rendering.rig import Rig
from raytrain_jobs.tasks.rendering.views import Pose, View, background_value, scaled_camera
from raytrain_jobs.tasks.rendering.volume import composite, intersect_box

_RAYS_AT_ONCE = 2**18


class Renderer(nn.Module):
    """The rendering task's model: a radiance field, and the volume rendering of rays through it."""

    warp: Tensor | None

    def __init__(self, job: RenderingJob, views: list[View], depth: float | None = None) -> None:
        """Without views, the sizes that depend on them come with the weights that are loaded next."""
        super().__init__()
        self.background, self._chunk = background_value(job.data), cast(FieldSection, job.model).chunk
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
    config = cast(Nerf, job.model)
    return NerfField(config, box, near, partial(own_module, job) if config.factory else None)
