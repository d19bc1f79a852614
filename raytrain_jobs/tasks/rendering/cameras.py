"""The one camera model: x_camera = R x + T, with x right, y down and z forward. Pixel centres are integers."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from raytrain_jobs.engine.kernels import full_float32
from raytrain_jobs.engine.transfers import constant
from raytrain_jobs.tasks.rendering.lenses import Lens

_WIDEST_TURN = math.radians(30)
_DEPTH_OVER_WIDTH = 0.35


@dataclass(frozen=True, eq=False)
class Camera:
    """A lens and a world-to-camera pose, [3, 3] and [3], with OpenCV's axes: x right, y down, z forward."""

    lens: Lens
    rotation: np.ndarray
    translation: np.ndarray
    stated_position: np.ndarray | None = None

    @classmethod
    def from_opengl(cls, lens: Lens, camera_to_world: np.ndarray) -> "Camera":
        """From a pose whose axes are x right, y up and z backward."""
        axes = camera_to_world[:3, :3] * (1, -1, -1)
        rotation = (axes / np.linalg.norm(axes, axis=0).mean()).T
        return cls(lens, rotation, -rotation @ camera_to_world[:3, 3], camera_to_world[:3, 3])

    def to_opengl(self) -> np.ndarray:
        return np.column_stack([self.rotation.T * (1, -1, -1), self.position])

    def shifted(self, origin: np.ndarray) -> "Camera":
        """In the coordinates that have their zero at `origin`."""
        return Camera(self.lens, self.rotation, -self.rotation @ (self.position - origin))

    @property
    def position(self) -> np.ndarray:
        """As `origin`, which a rotation of six digits puts metres off in georeferenced coordinates."""
        return self.origin if self.stated_position is None else self.stated_position

    @property
    def origin(self) -> np.ndarray:
        return -self.rotation.T @ self.translation

    @property
    def is_rigid(self) -> bool:
        return bool(abs(self.rotation @ self.rotation.T - np.eye(3)).max() < 0.02 and np.linalg.det(self.rotation) > 0)

    def rays(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Origins and directions, [N, 3], for pixels numbered row by row. A step of 1 along a ray is 1 in depth.

        Rays bend for the lens, so that images need not be resampled. For a wide lens, depth is distance.
        """
        local = self.lens.directions(pixels.numpy())
        directions = (
            local[:, :1] * self.rotation[0] + local[:, 1:2] * self.rotation[1] + local[:, 2:] * self.rotation[2]
        )
        return torch.from_numpy(self.origin).float().expand(len(pixels), 3), torch.from_numpy(directions).float()

    def all_rays(self) -> tuple[Tensor, Tensor]:
        return self.rays(torch.arange(self.lens.width * self.lens.height))

    def project(self, points: np.ndarray) -> np.ndarray:
        """World points, [N, 3], to pixels, [N, 2]. Points that the lens cannot show get -1."""
        return self.lens.project(points @ self.rotation.T + self.translation)

    def pixels_of(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the points that are in sight, and the numbers of their pixels."""
        places, size = self.project(points).round(), (self.lens.width, self.lens.height)
        in_sight = np.flatnonzero(((places >= 0) & (places < size)).all(axis=1))
        return in_sight, (places[in_sight] @ (1, size[0])).astype(np.int64)


def from_convention(matrix: np.ndarray, convention: str) -> np.ndarray:
    """A pose of `data.poses`, as camera-to-world with OpenGL's axes."""
    if convention.endswith("world_to_camera"):
        matrix = np.linalg.inv(np.vstack([matrix[:3], [0, 0, 0, 1]]))
    return matrix * (1, -1, -1, 1) if convention.startswith("opencv") else matrix


def focus_of(cameras: list[Camera]) -> tuple[np.ndarray, float]:
    """The point nearest to all optical axes, and the cameras' median distance from it."""
    origins = np.array([camera.origin for camera in cameras])
    across = np.array([np.eye(3) - np.outer(camera.rotation[2], camera.rotation[2]) for camera in cameras])
    # Parallel axes meet nowhere; a weak pull towards the cameras keeps the point near them.
    pull = 1e-4 * np.eye(3)
    focus = np.linalg.solve(across.mean(0) + pull, np.einsum("nij,nj->i", across + pull, origins) / len(cameras))
    return focus, float(np.median(np.linalg.norm(origins - focus, axis=1))) or 1.0


def level_up(cameras: list[Camera]) -> np.ndarray:
    """People tilt a camera down, but seldom sideways. So up is at right angles to all x axes, where those differ."""
    rights, mean_up = (
        np.array([camera.rotation[0] for camera in cameras]),
        -np.mean([c.rotation[1] for c in cameras], 0),
    )
    up = np.linalg.solve(rights.T @ rights / len(cameras) + 0.003 * np.eye(3), mean_up - 1e-3 * cameras[0].rotation[1])
    return up / np.linalg.norm(up)


def middle_pose(cameras: list[Camera]) -> np.ndarray:
    """World to camera, 4 x 4."""
    rotation = Rotation.from_matrix([camera.rotation for camera in cameras]).mean().as_matrix()
    centre = np.mean([camera.origin for camera in cameras], axis=0)
    return np.vstack([np.column_stack([rotation, -rotation @ centre]), [0, 0, 0, 1]])


def face_forward(cameras: list[Camera], nearest: float) -> bool:
    if any(camera.lens.is_wide for camera in cameras):
        return False
    pose = middle_pose(cameras)
    is_aligned = all(camera.rotation[2] @ pose[2, :3] > math.cos(_WIDEST_TURN) for camera in cameras)
    return is_aligned and all(np.linalg.norm(pose[:3] @ [*camera.origin, 1]) < nearest for camera in cameras)


def fit_ndc(cameras: list[Camera], nearest: float) -> tuple[np.ndarray, np.ndarray]:
    """The matrix to normalised device coordinates (NDC), and the box there that holds all that the cameras see.

    NDC is the view through the middle camera, with depth as disparity. Everything from the near plane to infinity
    then fits into a box, and rays stay straight.
    """
    near = 0.9 * nearest
    matrix = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, -near], [0, 0, 1, 0]]) @ middle_pose(cameras)
    ends = []
    for camera in cameras:
        width, height = camera.lens.width, camera.lens.height
        corners = torch.tensor([0, width - 1, width * (height - 1), width * height - 1])
        if camera.lens.model:  # its corners may have no rays
            probes = camera.lens.probes()
            corners = torch.from_numpy(probes[np.isfinite(camera.lens.directions(probes)[:, 0])])
        starts, spans = rays_to_ndc(torch.from_numpy(matrix).float(), *camera.rays(corners))
        ends += [starts, starts + spans]
    box = np.stack([torch.cat(ends).amin(0), torch.cat(ends).amax(0)]).astype(float)
    depth = _DEPTH_OVER_WIDTH * (box[1] - box[0])[:2].max()
    matrix[2] *= depth
    box[:, 2] = 0, depth
    return matrix, box


def rays_to_ndc(matrix: Tensor, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Rays that run from the near plane, at 0, to infinity, at 1."""
    with full_float32(origins.device):
        starts, ends = F.pad(origins, (0, 1), value=1) @ matrix.T, F.pad(directions, (0, 1)) @ matrix.T
    ends = torch.where(ends[:, 3:] > 1e-3, ends, constant([1e3, 1e3, 1, 1], ends))  # what looks away misses the box
    starts = starts - ends * (starts[:, 2:3] / ends[:, 2:3])
    starts = starts[:, :3] / starts[:, 3:]
    return starts, ends[:, :3] / ends[:, 3:] - starts


def ndc_to_world(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Back to the world. What lies at infinity comes to rest at 50 times the near plane's depth."""
    farthest = 0.98 * np.linalg.norm(matrix[2, :3]) / np.linalg.norm(matrix[3, :3])
    homogeneous = np.column_stack([points[:, :2], points[:, 2].clip(max=farthest), np.ones(len(points))])
    world = homogeneous @ np.linalg.inv(matrix).T
    return world[:, :3] / world[:, 3:]
