"""The one camera model: x_camera = R x + T, with x right, y down and z forward. Pixel centres are integers."""

import math
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from raytrain_jobs.engine.kernels import full_float32
from raytrain_jobs.engine.transfers import constant

_WIDEST_TURN = math.radians(30)
_DEPTH_OVER_WIDTH = 0.35


def distortion_keys(fisheye: bool) -> tuple[str, ...]:
    """OpenCV's coefficients, in the order of `Lens.distortion`."""
    return ("k1", "k2", "k3", "k4") if fisheye else ("k1", "k2", "p1", "p2", "k3")


@dataclass(frozen=True)
class Lens:
    """Intrinsics in pixels, with OpenCV's distortion coefficients."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    skew: float = 0.0
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, width: int, height: int, distortion: tuple[float, ...] = ()) -> "Lens":
        (fx, skew, cx), (_, fy, cy) = matrix[:2].tolist()
        return cls(width, height, fx, fy, cx, cy, skew, distortion)

    def resized(self, width: int, height: int) -> "Lens":
        across, down = width / self.width, height / self.height
        focal = {"fx": self.fx * across, "fy": self.fy * down, "skew": self.skew * across}
        centre = {"cx": (self.cx + 0.5) * across - 0.5, "cy": (self.cy + 0.5) * down - 0.5}
        return replace(self, width=width, height=height, **focal, **centre)  # type: ignore[arg-type]

    def scaled(self, scale: float) -> "Lens":
        return self.resized(max(1, round(self.width * scale)), max(1, round(self.height * scale)))

    def to_plane(self, pixels: np.ndarray) -> np.ndarray:
        """[N, 2] pixels to the points, [N, 2], where their rays cross z = 1."""
        y = (pixels[:, 1] - self.cy) / self.fy
        points = np.stack([(pixels[:, 0] - self.cx - self.skew * y) / self.fx, y], axis=1)[:, None]
        if self.fisheye:
            points = cv2.fisheye.undistortPoints(points, np.eye(3), np.array(self.distortion))
        elif any(self.distortion):
            until = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-10)
            undistort: Any = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # its name in OpenCV 4
            points = undistort(points, np.eye(3), np.array(self.distortion), R=None, P=None, criteria=until)
        return points[:, 0]

    def plane_points(self, numbers: np.ndarray) -> np.ndarray:
        """`to_plane`, for pixels numbered row by row."""
        rows, columns = np.divmod(numbers, self.width)
        return self.to_plane(np.stack([columns, rows], axis=1).astype(np.float64))


@dataclass(frozen=True, eq=False)
class Camera:
    """A lens and a world-to-camera pose, [3, 3] and [3], with OpenCV's axes: x right, y down, z forward."""

    lens: Lens
    rotation: np.ndarray
    translation: np.ndarray

    @classmethod
    def from_opengl(cls, lens: Lens, camera_to_world: np.ndarray) -> "Camera":
        """From a pose whose axes are x right, y up and z backward."""
        axes = camera_to_world[:3, :3] * (1, -1, -1)
        rotation = (axes / np.linalg.norm(axes, axis=0).mean()).T
        return cls(lens, rotation, -rotation @ camera_to_world[:3, 3])

    @property
    def origin(self) -> np.ndarray:
        return -self.rotation.T @ self.translation

    @property
    def is_rigid(self) -> bool:
        return bool(abs(self.rotation @ self.rotation.T - np.eye(3)).max() < 0.02 and np.linalg.det(self.rotation) > 0)

    def rays(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Origins and directions, [N, 3], for pixels numbered row by row. A step of 1 along a ray is 1 in depth.

        Rays bend for the lens, so that images need not be resampled.
        """
        plane = self.lens.plane_points(pixels.numpy())
        directions = plane[:, :1] * self.rotation[0] + plane[:, 1:] * self.rotation[1] + self.rotation[2]
        return torch.from_numpy(self.origin).float().expand(len(pixels), 3), torch.from_numpy(directions).float()

    def all_rays(self) -> tuple[Tensor, Tensor]:
        return self.rays(torch.arange(self.lens.width * self.lens.height))

    def project(self, points: np.ndarray) -> np.ndarray:
        """World points, [N, 3], to pixels, [N, 2]. Points behind the camera get -1."""
        local, lens = points @ self.rotation.T + self.translation, self.lens
        plane = local[:, :2] / local[:, 2:]
        if lens.fisheye:
            plane = cv2.fisheye.distortPoints(plane[:, None], np.eye(3), np.array(lens.distortion))[:, 0]
        else:
            plane = _distort(plane[:, 0], plane[:, 1], lens.distortion)
        pixels = plane @ np.array([[lens.fx, 0], [lens.skew, lens.fy]]) + (lens.cx, lens.cy)
        return np.where(local[:, 2:] > 0, pixels, -1)


def _distort(x: np.ndarray, y: np.ndarray, distortion: tuple[float, ...]) -> np.ndarray:
    """cv2.projectPoints would also compute 30 derivatives for each of a lattice's millions of points."""
    k1, k2, p1, p2, k3, *_ = (*distortion, 0, 0, 0, 0, 0)
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    across = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    return np.stack([across, y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y], 1)


def focus_of(cameras: list[Camera]) -> tuple[np.ndarray, float]:
    """The point nearest to all optical axes, and the cameras' median distance from it."""
    origins = np.array([camera.origin for camera in cameras])
    across = np.array([np.eye(3) - np.outer(camera.rotation[2], camera.rotation[2]) for camera in cameras])
    # Parallel axes meet nowhere; a weak pull towards the cameras keeps the point near them.
    pull = 1e-4 * np.eye(3)
    focus = np.linalg.solve(across.mean(0) + pull, np.einsum("nij,nj->i", across + pull, origins) / len(cameras))
    return focus, float(np.median(np.linalg.norm(origins - focus, axis=1))) or 1.0


def middle_pose(cameras: list[Camera]) -> np.ndarray:
    """World to camera, 4 x 4."""
    rotation = Rotation.from_matrix([camera.rotation for camera in cameras]).mean().as_matrix()
    centre = np.mean([camera.origin for camera in cameras], axis=0)
    return np.vstack([np.column_stack([rotation, -rotation @ centre]), [0, 0, 0, 1]])


def face_forward(cameras: list[Camera], nearest: float) -> bool:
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
