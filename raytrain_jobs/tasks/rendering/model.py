"""A field, with what is needed to turn it into pictures."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import Grid, NeuralBody, RenderingJob
from raytrain_jobs.tasks.rendering.data import background_value, scaled_camera
from raytrain_jobs.tasks.rendering.fields.base import Field
from raytrain_jobs.tasks.rendering.fields.body import NeuralBodyField
from raytrain_jobs.tasks.rendering.fields.grid import VoxelGrid
from raytrain_jobs.tasks.rendering.fields.nerf import NerfField
from raytrain_jobs.tasks.rendering.records import Pose, View
from raytrain_jobs.tasks.rendering.rig import Rig
from raytrain_jobs.tasks.rendering.volume import composite, intersect_box
from raytrain_jobs.tasks.rendering.warp import warp_rays
from raytrain_jobs.vision.own_module import own_module


class Renderer(nn.Module):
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
            self.rig.remember(
                cameras, depth if job.data.warp else None, poses if isinstance(job.model, NeuralBody) else []
            )

    def in_field(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """World rays in the field's own space."""
        return (origins, directions) if self.warp is None else warp_rays(self.warp, origins, directions)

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
        for pixels in torch.arange(count).split(self._chunk):
            origins, directions = self.in_field(*(part.to(device) for part in camera.rays(pixels)))
            near, far = intersect_box(origins, directions, self.field.bounds(posed))
            if (hit := near < far).any():
                for name, values in self.render_rays(origins[hit], directions[hit], posed).items():
                    maps[name][pixels.to(device)[hit]] = values
        return maps


def _build_field(job: RenderingJob, poses: list[Pose]) -> Field:
    if isinstance(job.model, NeuralBody):
        return NeuralBodyField(
            job.model, *((poses[0].vertices, poses[-1].frame + 1) if poses else (torch.zeros(1, 3), 1))
        )
    box, near = torch.tensor(job.data.box), cast(float, job.data.near)
    if isinstance(job.model, Grid):
        return VoxelGrid(job.model, box, near)
    return NerfField(job.model, box, near, partial(own_module, job) if job.model.factory else None)
