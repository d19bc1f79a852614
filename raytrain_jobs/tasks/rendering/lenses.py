"""A lens: from pixels to rays in the camera's axes, and back. Pixel centres are integers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np

from raytrain_jobs.tasks.rendering.projections import COEFFICIENTS, GENERAL_MODEL, projection_of

_PROBES_A_SIDE = 17
_WIDE_ANGLE = math.radians(80)
_MOST_PIXELS_OFF = 0.1
_POINTS_AT_ONCE = 2**13


@dataclass(frozen=True)
class Lens:
    """Intrinsics in pixels, with distortion coefficients in the order of `COEFFICIENTS`."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    skew: float = 0.0
    distortion: tuple[float, ...] = ()
    fisheye: bool = False
    model: str = ""
    """Of `projections`. Without one, it is OpenCV's pinhole or fisheye, and OpenCV finds the rays."""

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, width: int, height: int, distortion: tuple[float, ...] = ()) -> "Lens":
        (fx, skew, cx), (_, fy, cy) = matrix[:2].tolist()
        return cls(width, height, fx, fy, cx, cy, skew, distortion)

    @classmethod
    def from_colmap(cls, model: str, width: int, height: int, named: Mapping[str, float]) -> "Lens":
        """From COLMAP's names of a model and its parameters. Its pixel centres are half-integers."""
        model, (fx, fy, cx, cy) = GENERAL_MODEL[model], (named[key] for key in ("fx", "fy", "cx", "cy"))
        if not np.isfinite(list(named.values())).all() or min(fx, fy, width, height) <= 0:
            raise ValueError("its focal length or size is not a positive number")
        distortion = tuple(named.get(key, 0.0) for key in COEFFICIENTS[model])
        own = "" if model in ("OPENCV", "OPENCV_FISHEYE") else model
        return cls(width, height, fx, fy, cx - 0.5, cy - 0.5, 0.0, distortion, "FISHEYE" in model, own)

    def resized(self, width: int, height: int) -> "Lens":
        across, down = width / self.width, height / self.height
        focal = {"fx": self.fx * across, "fy": self.fy * down, "skew": self.skew * across}
        centre = {"cx": (self.cx + 0.5) * across - 0.5, "cy": (self.cy + 0.5) * down - 0.5}
        return replace(self, width=width, height=height, **focal, **centre)  # type: ignore[arg-type]

    def scaled(self, scale: float) -> "Lens":
        return self.resized(max(1, round(self.width * scale)), max(1, round(self.height * scale)))

    def directions(self, numbers: np.ndarray) -> np.ndarray:
        """Rays, [N, 3], for pixels numbered row by row. They are 1 deep, or 1 long if the lens is wide, or NaN."""
        rows, columns = np.divmod(numbers, self.width)
        pixels = np.stack([columns, rows], axis=1).astype(np.float64)
        if not self.model:
            return np.column_stack([self.to_plane(pixels), np.ones(len(pixels))])
        rays = self._unit_rays(pixels)
        return rays if self.is_wide else rays / rays[:, 2:]

    def project(self, points: np.ndarray) -> np.ndarray:
        """Points in the camera's axes, [N, 3], to pixels, [N, 2]. Those that the lens cannot show get -1."""
        if self.model:
            with np.errstate(all="ignore"):
                image = projection_of(self.model, self.distortion).project(points[:, :2] @ (1, 1j), points[:, 2])
            plane, is_shown = np.column_stack([image.real, image.imag]), np.isfinite(image)[:, None]
        else:
            plane, is_shown = points[:, :2] / points[:, 2:], points[:, 2:] > 0
            if self.fisheye:
                plane = cv2.fisheye.distortPoints(plane[:, None], np.eye(3), np.array(self.distortion))[:, 0]
            else:
                plane = _distort(plane[:, 0], plane[:, 1], self.distortion)
        return np.where(is_shown, plane @ np.array([[self.fx, 0], [self.skew, self.fy]]) + (self.cx, self.cy), -1)

    def to_plane(self, pixels: np.ndarray) -> np.ndarray:
        """By OpenCV: [N, 2] pixels to the points, [N, 2], where their rays cross z = 1."""
        points = self._in_focal_lengths(pixels)[:, None]
        if self.fisheye:
            points = cv2.fisheye.undistortPoints(points, np.eye(3), np.array(self.distortion))
        elif any(self.distortion):
            until = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-10)
            undistort: Any = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # its name in OpenCV 4
            points = undistort(points, np.eye(3), np.array(self.distortion), R=None, P=None, criteria=until)
        return points[:, 0]

    def _in_focal_lengths(self, pixels: np.ndarray) -> np.ndarray:
        y = (pixels[:, 1] - self.cy) / self.fy
        return np.stack([(pixels[:, 0] - self.cx - self.skew * y) / self.fx, y], axis=1)

    def _unit_rays(self, pixels: np.ndarray) -> np.ndarray:
        projection, rays = projection_of(self.model, self.distortion), np.empty((len(pixels), 3))
        for start in range(0, len(pixels), _POINTS_AT_ONCE):
            x, y = self._in_focal_lengths(pixels[start : start + _POINTS_AT_ONCE]).T
            with np.errstate(all="ignore"):
                across, ahead = projection.unproject(x + 1j * y)
            rays[start : start + len(x)] = np.column_stack([across.real, across.imag, ahead])
        return rays / np.linalg.norm(rays, axis=1, keepdims=True)

    def probes(self) -> np.ndarray:
        """The numbers of a few pixels all over the image, with its corners."""
        columns, rows = (np.linspace(0, side - 1, _PROBES_A_SIDE).astype(int) for side in (self.width, self.height))
        return (rows[:, None] * self.width + columns).ravel()

    @cached_property
    def _cosines(self) -> np.ndarray:
        """Of the angles from the axis, out to the image's very edge, so that they are the same at any size."""
        if not self.model:
            return np.ones(1)
        sides = (np.linspace(-0.5, side - 0.5, _PROBES_A_SIDE) for side in (self.width, self.height))
        return self._unit_rays(np.stack(np.meshgrid(*sides), axis=2).reshape(-1, 2))[:, 2]

    @property
    def is_wide(self) -> bool:
        """Some rays run so far sideways that depth along the axis means nothing."""
        return bool((self._cosines < math.cos(_WIDE_ANGLE)).any())

    @property
    def blind_share(self) -> float:
        """About how much of the image no ray reaches, such as the corners around a circular fisheye."""
        return float(np.isnan(self._cosines).mean())


@lru_cache(maxsize=4096)
def with_true_rays(lens: Lens) -> Lens:
    """OpenCV stops at 90 degrees from the axis, and may not converge for strong distortion. Then we take over."""
    if lens.model or not (lens.fisheye or any(lens.distortion)):
        return lens
    own = replace(lens, model="OPENCV_FISHEYE" if lens.fisheye else "OPENCV")
    theirs, ours = (one.directions(lens.probes()) for one in (lens, own))
    theirs, ours = (rays / np.linalg.norm(rays, axis=1, keepdims=True) for rays in (theirs, ours))
    return lens if (abs(theirs - ours) * lens.fx < _MOST_PIXELS_OFF).all() else own


def _distort(x: np.ndarray, y: np.ndarray, distortion: tuple[float, ...]) -> np.ndarray:
    """cv2.projectPoints would also compute 30 derivatives for each of a lattice's millions of points."""
    k1, k2, p1, p2, k3, *_ = (*distortion, 0, 0, 0, 0, 0)
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    across = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    return np.stack([across, y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y], 1)
