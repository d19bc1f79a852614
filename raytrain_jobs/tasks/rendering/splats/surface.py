"""A mesh of splats, which have no density: their depth maps are fused into a truncated signed distance (TSDF)."""

import math
from dataclasses import replace

import numpy as np
import torch
from skimage.measure import marching_cubes

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.fields.base import dilate
from raytrain_jobs.tasks.rendering.splats.model import SplatScene

_MOST_VIEWS, _MOST_SIDE = 32, 1024
_BAND = 3  # in voxels


def usual_box(scene: SplatScene) -> np.ndarray:
    """Around the solid Gaussians, out to the cameras' distance from the focus."""
    unit, opacities = float(scene.unit), scene.gaussians.opacities.sigmoid()
    means = scene.gaussians.means[opacities >= opacities.max() / 2].cpu().numpy() * unit
    box = np.percentile(means, [0.5, 99.5], axis=0) + 0.05 * unit * np.array([[-1], [1]])
    return box.clip(scene.rig.focus - unit, scene.rig.focus + unit)


def fused_surface(scene: SplatScene, lower: np.ndarray, voxel: float, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Its vertices and faces. Only the sites near what a camera sees are measured."""
    cameras, views, near = scene.rig.training_cameras(), [], torch.zeros(shape, dtype=torch.bool)
    for camera in cameras[:: math.ceil(len(cameras) / _MOST_VIEWS)]:
        lens = camera.lens  # with a pixel to a voxel, the points leave no holes
        lens = lens.scaled(min(float(scene.unit) / voxel / lens.fx, _MOST_SIDE / max(lens.width, lens.height)))
        maps = scene.render_view(camera := replace(camera, lens=lens), None)
        depths = torch.where(maps["acc_map"] > 0.5, maps["depth_map"] / maps["acc_map"], math.inf).cpu()
        origins, directions = camera.all_rays()
        sites = ((origins + depths[:, None] * directions - torch.from_numpy(lower)) / voxel).round()
        near[sites[((sites >= 0) & (sites < torch.tensor(shape))).all(1)].long().unbind(1)] = True
        views.append((camera, depths.numpy()))
    indices = dilate(dilate(near)).nonzero().numpy()
    sums, counts = np.zeros((2, len(indices)))
    for camera, depth_map in views:
        seen, distances = _distances(lower + voxel * indices, camera, depth_map)
        is_known = distances > -_BAND * voxel  # what lies further behind a surface is hidden
        sums[seen[is_known]] += np.minimum(distances[is_known] / (_BAND * voxel), 1)
        counts[seen[is_known]] += 1
    signed, is_measured = np.ones(shape, np.float32), torch.zeros(shape, dtype=torch.bool)
    signed[tuple(indices.T)], is_measured[tuple(indices[counts > 0].T)] = sums / counts.clip(min=1), True
    whole = (~dilate(~is_measured)).numpy()
    if not (signed[whole] < 0).any() or not (signed[whole] > 0).any():
        raise InputError("The splats have no opaque surface in the box; train longer, or lower model.mesh_voxel.")
    vertices, faces, *_ = marching_cubes(signed, 0, mask=whole, allow_degenerate=False)
    return lower + voxel * vertices, faces


def _distances(points: np.ndarray, camera: Camera, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which points are in sight, and how far they are in front of the surface."""
    seen, pixels = camera.pixels_of(points)
    return seen, depths[pixels] - (points[seen] @ camera.rotation[2] + camera.translation[2])
