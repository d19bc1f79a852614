"""The one camera model: x_camera = R x + T, with x right, y down and z forward. Pixel centres are integers."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Lens:
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    skew: float = 0.0
    distortion: tuple[float, ...] = ()
    """OpenCV's k1, k2, p1, p2, k3; for a fisheye, k1 to k4."""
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
            points = cv2.undistortPoints(points, np.eye(3), np.array(self.distortion), criteria=until)
        return points[:, 0]


@dataclass(frozen=True, eq=False)
class Camera:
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
        rows, columns = np.divmod(pixels.numpy(), self.lens.width)
        plane = self.lens.to_plane(np.stack([columns, rows], axis=1).astype(np.float64))
        directions = torch.from_numpy(
            plane[:, :1] * self.rotation[0] + plane[:, 1:] * self.rotation[1] + self.rotation[2]
        )
        return torch.from_numpy(self.origin).float().expand(len(pixels), 3), directions.float()

    def all_rays(self) -> tuple[Tensor, Tensor]:
        return self.rays(torch.arange(self.lens.width * self.lens.height))

    def project(self, points: np.ndarray) -> np.ndarray:
        """World points, [N, 3], to pixels, [N, 2]. Points behind the camera get -1."""
        local, lens = points @ self.rotation.T + self.translation, self.lens
        if lens.fisheye:
            plane = cv2.fisheye.distortPoints(
                (local[:, :2] / local[:, 2:])[:, None], np.eye(3), np.array(lens.distortion)
            )[:, 0]
        else:
            plane = _distort(local[:, :2] / local[:, 2:], *lens.distortion)
        pixels = plane @ np.array([[lens.fx, 0], [lens.skew, lens.fy]]) + (lens.cx, lens.cy)
        return np.where(local[:, 2:] > 0, pixels, -1)


def _distort(
    plane: np.ndarray, k1: float = 0, k2: float = 0, p1: float = 0, p2: float = 0, k3: float = 0
) -> np.ndarray:
    """cv2.projectPoints would also compute 30 derivatives for each of a lattice's millions of points."""
    x, y = plane.T
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    return np.stack(
        [x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y], 1
    )


def focus_of(cameras: list[Camera]) -> tuple[np.ndarray, float]:
    """The point nearest to all optical axes, and the cameras' median distance from it."""
    origins = np.array([camera.origin for camera in cameras])
    across = np.array([np.eye(3) - np.outer(camera.rotation[2], camera.rotation[2]) for camera in cameras])
    # Parallel axes meet nowhere; a weak pull towards the cameras keeps the point near them.
    pull = 1e-4 * np.eye(3)
    focus = np.linalg.solve(across.mean(0) + pull, np.einsum("nij,nj->i", across + pull, origins) / len(cameras))
    return focus, float(np.median(np.linalg.norm(origins - focus, axis=1))) or 1.0
