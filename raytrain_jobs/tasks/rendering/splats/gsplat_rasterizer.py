"""The rasteriser for CUDA, from the gsplat package."""

import gsplat
import numpy as np
import torch
from torch import Tensor

from raytrain_jobs.engine.transfers import constant
from raytrain_jobs.tasks.rendering.splats.gaussians import Frustum, Gaussians


def rasterize(gaussians: Gaussians, frustum: Frustum) -> Tensor:
    pose = np.vstack([np.column_stack([frustum.rotation, frustum.translation]), [0, 0, 0, 1]])
    # Its pixel centres are half-integers.
    intrinsics = [[frustum.fx, 0, frustum.cx + 0.5], [0, frustum.fy, frustum.cy + 0.5], [0, 0, 1]]
    sums, opacity, _ = gsplat.rasterization(
        means=gaussians.means,
        quats=gaussians.rotations,
        scales=gaussians.scales.exp(),
        opacities=gaussians.opacities.sigmoid(),
        colors=torch.cat([gaussians.colours[:, None], gaussians.harmonics], dim=1),
        viewmats=constant([pose.tolist()], gaussians.means),
        Ks=constant([intrinsics], gaussians.means),
        width=frustum.width,
        height=frustum.height,
        near_plane=frustum.near,
        eps2d=frustum.dilation,
        sh_degree=frustum.degree,
        packed=False,
        render_mode="RGB+D",
        rasterize_mode="antialiased" if frustum.antialias else "classic",
    )
    return torch.cat([sums[0, ..., :3], opacity[0], sums[0, ..., 3:].detach()], dim=2).permute(2, 0, 1)
