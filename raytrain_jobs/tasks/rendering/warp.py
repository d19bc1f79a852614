"""A space for forward-facing captures: the view through the middle camera, with depth as disparity.

Everything from the near plane to infinity then fits into a box, and rays stay straight.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from raytrain_jobs.tasks.rendering.cameras import Camera

_WIDEST_TURN = math.radians(30)
_DEPTH_OVER_WIDTH = 0.35


def middle_pose(cameras: list[Camera]) -> np.ndarray:
    """World to camera, 4 x 4."""
    rotation = Rotation.from_matrix([camera.rotation for camera in cameras]).mean().as_matrix()
    centre = np.mean([camera.origin for camera in cameras], axis=0)
    return np.vstack([np.column_stack([rotation, -rotation @ centre]), [0, 0, 0, 1]])


def face_forward(cameras: list[Camera], nearest: float) -> bool:
    pose = middle_pose(cameras)
    is_aligned = all(camera.rotation[2] @ pose[2, :3] > math.cos(_WIDEST_TURN) for camera in cameras)
    return is_aligned and all(np.linalg.norm(pose[:3] @ [*camera.origin, 1]) < nearest for camera in cameras)


def fit_warp(cameras: list[Camera], nearest: float) -> tuple[np.ndarray, np.ndarray]:
    """The matrix, and the box in its space that holds all that the cameras see."""
    near = 0.9 * nearest
    matrix = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, -near], [0, 0, 1, 0]]) @ middle_pose(cameras)
    ends = []
    for camera in cameras:
        width, height = camera.lens.width, camera.lens.height
        corners = torch.tensor([0, width - 1, width * (height - 1), width * height - 1])
        starts, spans = warp_rays(torch.from_numpy(matrix).float(), *camera.rays(corners))
        ends += [starts, starts + spans]
    box = np.stack([torch.cat(ends).amin(0), torch.cat(ends).amax(0)]).astype(float)
    depth = _DEPTH_OVER_WIDTH * (box[1] - box[0])[:2].max()
    matrix[2] *= depth
    box[:, 2] = 0, depth
    return matrix, box


def warp_rays(matrix: Tensor, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Rays that run from the near plane, at 0, to infinity, at 1."""
    with torch.autocast(origins.device.type, enabled=False):
        starts, ends = F.pad(origins, (0, 1), value=1) @ matrix.T, F.pad(directions, (0, 1)) @ matrix.T
    ends = torch.where(ends[:, 3:] > 1e-3, ends, ends.new_tensor([1e3, 1e3, 1, 1]))  # what looks away misses the box
    starts = starts - ends * (starts[:, 2:3] / ends[:, 2:3])
    starts = starts[:, :3] / starts[:, 3:]
    return starts, ends[:, :3] / ends[:, 3:] - starts


def unwarp(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Back to the world. What lies at infinity comes to rest at 50 times the near plane's depth."""
    farthest = 0.98 * np.linalg.norm(matrix[2, :3]) / np.linalg.norm(matrix[3, :3])
    world = (
        np.column_stack([points[:, :2], points[:, 2].clip(max=farthest), np.ones(len(points))])
        @ np.linalg.inv(matrix).T
    )
    return world[:, :3] / world[:, 3:]
