"""Lens models: from a ray in the camera's axes to a point of the image, in focal lengths from its centre, and back.

A point (x, y) is the complex number x + iy. A ray is such a number `across` its axis, and a real one `ahead`.
NaN stands for a ray that the lens does not show, and for a point that no ray reaches.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np

Rays = tuple[np.ndarray, np.ndarray]

COEFFICIENTS = {
    model: tuple(names.split())
    for model, names in {
        "OPENCV": "k1 k2 p1 p2 k3",
        "OPENCV_K4": "k1 k2 p1 p2 k3 k4",  # nerfstudio's and Metashape's: k4 goes on with the series
        "FULL_OPENCV": "k1 k2 p1 p2 k3 k4 k5 k6",
        "OPENCV_FISHEYE": "k1 k2 k3 k4",
        "THIN_PRISM_FISHEYE": "k1 k2 p1 p2 k3 k4 sx1 sy1",
        "RAD_TAN_THIN_PRISM_FISHEYE": "k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3",
        "FOV": "omega",
        "DIVISION": "k",
        "EUCM": "alpha beta",
        "EQUIRECTANGULAR": "",
    }.items()
}
GENERAL_MODEL = {
    **{model: model for model in COEFFICIENTS},
    **dict.fromkeys(("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL"), "OPENCV"),
    **dict.fromkeys(("SIMPLE_FISHEYE", "FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE"), "OPENCV_FISHEYE"),
    "SIMPLE_DIVISION": "DIVISION",
}
_NEWTON_STEPS, _NUDGE, _TOLERANCE, _TINY = 5, 1e-7, 1e-6, 1e-300


class Projection(Protocol):
    def project(self, across: np.ndarray, ahead: np.ndarray) -> np.ndarray: ...

    def unproject(self, points: np.ndarray) -> Rays: ...


@lru_cache(maxsize=4096)
def projection_of(model: str, coefficients: tuple[float, ...]) -> Projection:
    """`coefficients` are in the order of `COEFFICIENTS`."""
    match model:
        case "FOV":
            return _FieldOfView(abs(coefficients[0]) or 1e-9)
        case "DIVISION":
            return _Division(*coefficients)
        case "EUCM":
            return _Unified(*coefficients)
        case "EQUIRECTANGULAR":
            return _Panorama()
    return _polynomial(model, dict(zip(COEFFICIENTS[model], coefficients, strict=False)))


def _polynomial(model: str, named: Mapping[str, float]) -> "_Polynomial":
    def of(names: str) -> list[float]:
        return [named.get(name, 0.0) for name in names.split()]

    if model == "RAD_TAN_THIN_PRISM_FISHEYE":
        prism = [complex(*of("s0 s2")), complex(*of("s1 s3"))]
        return _Polynomial(True, of("k0 k1 k2 k3 k4 k5"), [], complex(*of("p0 p1")), prism, is_chained=True)
    above, below = (of("k1 k2 k3"), of("k4 k5 k6")) if model == "FULL_OPENCV" else (of("k1 k2 k3 k4"), [])
    return _Polynomial("FISHEYE" in model, above, below, complex(*of("p2 p1")), [complex(*of("sx1 sy1"))])


def _series(squares: np.ndarray, factors: list[float] | list[complex]) -> np.ndarray:
    """a r^2 + b r^4 + ..."""
    total = np.zeros_like(squares)
    for factor in reversed(factors):
        total = (total + factor) * squares
    return total


def _squared(points: np.ndarray) -> np.ndarray:
    return points.real**2 + points.imag**2


@dataclass(frozen=True)
class _Polynomial:
    """Radial, tangential and thin-prism distortion, of a pinhole's image or of an equidistant fisheye's."""

    is_fisheye: bool
    numerator: list[float]
    denominator: list[float]
    tangential: complex
    prism: list[complex]
    is_chained: bool = False
    """The other terms take the point after its radial distortion."""

    def _radial(self, points: np.ndarray) -> np.ndarray:
        squares = _squared(points)
        return points * ((1 + _series(squares, self.numerator)) / (1 + _series(squares, self.denominator)))

    def _distort(self, points: np.ndarray) -> np.ndarray:
        bent = self._radial(points)
        squares = _squared(points := bent if self.is_chained else points)
        tangential = 2 * self.tangential * squares + self.tangential.conjugate() * points * points
        return bent + tangential + _series(squares, self.prism)

    @cached_property
    def _radii(self) -> tuple[np.ndarray, np.ndarray]:
        """Before and after distortion, as far as they grow together: a fitted polynomial turns back somewhere."""
        before = np.linspace(0, math.pi, 2048) if self.is_fisheye else np.tan(np.linspace(0, 1.55, 2048))
        after = self._radial(before)
        end = 1 + np.append(np.diff(after) > 0, False).argmin()
        return before[:end], after[:end]

    def project(self, across: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        if self.is_fisheye:
            points = across / (abs(across) + _TINY) * np.arctan2(abs(across), ahead)
        else:
            points = across / np.where(ahead > 0, ahead, np.nan)
        return np.where(abs(points) <= self._radii[0][-1], self._distort(points), np.nan)

    def unproject(self, points: np.ndarray) -> Rays:
        before, after = self._radii
        found = points / (abs(points) + _TINY) * np.interp(abs(points), after, before)
        for _ in range(_NEWTON_STEPS):  # always as many, so that a ray does not depend on those drawn with it
            here, right, down = self._distort(found + np.array([[0], [_NUDGE], [_NUDGE * 1j]]))
            miss, by_x, by_y = points - here, (right - here).conj(), (down - here).conj()
            found = found + _NUDGE * (1j * (by_x * miss).imag - (by_y * miss).imag) / (by_x * by_y.conj()).imag
        found = np.where((abs(self._distort(found) - points) < _TOLERANCE) & (abs(found) <= before[-1]), found, np.nan)
        if self.is_fisheye:
            return found * np.sinc(abs(found) / math.pi), np.cos(abs(found))
        return found, np.ones(len(found))


@dataclass(frozen=True)
class _FieldOfView:
    omega: float

    def project(self, across: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        angle = np.arctan2(2 * math.tan(self.omega / 2) * abs(across), ahead)
        return across / (abs(across) + _TINY) * angle / self.omega

    def unproject(self, points: np.ndarray) -> Rays:
        angle = np.where(abs(points) * self.omega < math.pi, abs(points) * self.omega, np.nan)
        return points * np.sinc(angle / math.pi), 2 * math.tan(self.omega / 2) / self.omega * np.cos(angle)


@dataclass(frozen=True)
class _Division:
    k: float

    def project(self, across: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        divisor = ahead + np.sqrt(ahead**2 - 4 * self.k * _squared(across))
        return 2 * across / np.where(divisor > 0, divisor, np.nan)

    def unproject(self, points: np.ndarray) -> Rays:
        bend = self.k * _squared(points)
        return points, np.where(bend < 1, 1 + bend, np.nan)


@dataclass(frozen=True)
class _Unified:
    """The enhanced unified camera model."""

    alpha: float
    beta: float

    def project(self, across: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        length = np.sqrt(self.beta * _squared(across) + ahead**2)
        divisor = self.alpha * length + (1 - self.alpha) * ahead
        is_shown = (divisor > 0) & (self.alpha * ahead + (1 - self.alpha) * length > 0)
        return across / np.where(is_shown, divisor, np.nan)

    def unproject(self, points: np.ndarray) -> Rays:
        squares, alpha = self.beta * _squared(points), self.alpha
        return points, (1 - alpha**2 * squares) / (alpha * np.sqrt(1 - (2 * alpha - 1) * squares) + 1 - alpha)


class _Panorama:
    """A point is longitude and latitude."""

    def project(self, across: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        return np.arctan2(across.real, ahead) + 1j * np.arctan2(across.imag, np.hypot(across.real, ahead))

    def unproject(self, points: np.ndarray) -> Rays:
        level = np.cos(points.imag)
        return level * np.sin(points.real) + 1j * np.sin(points.imag), level * np.cos(points.real)
