"""From Gaussians in the world to ellipses in a picture, and their gradients back. Sixteen at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from raytrain_jobs.tasks.common.compiling import compiled, inner
from raytrain_jobs.tasks.common.lanes import COUNT, broadcast, clamp, exp, load, sqrt, store, where
from raytrain_jobs.tasks.rendering.splats import harmonics
from raytrain_jobs.tasks.rendering.splats.gaussians import LEAST_ALPHA, SH_0, Frustum

Vector = tuple[Any, Any, Any]
"""Of lanes, or of plain numbers."""
X, Y, XX, XY, YY, LOG_OPACITY, RED, GREEN, BLUE, DEPTH = range(10)
"""The columns of an ellipse. XX to YY are its inverse covariance. Gradients have those up to BLUE."""
# The rows of a table that holds 16 Gaussians side by side, or their gradients.
_MEAN, _SCALE, _ROTATION, _OPACITY, _COLOUR, _HARMONICS, _ROWS = 0, 3, 6, 10, 11, 14, 59
_FIRST_ROWS = (_MEAN, _SCALE, _ROTATION, _OPACITY, _COLOUR, _HARMONICS)
_VARIANCE_X, _VARIANCE_Y = DEPTH + 1, DEPTH + 2
_basis, _basis_gradient = inner(harmonics.basis), inner(harmonics.basis_gradient)


class Optics(NamedTuple):
    """A `Frustum`, as numba holds it."""

    width: float
    height: float
    focal: tuple[float, float]
    centre: tuple[float, float]
    limits: tuple[float, float, float, float]
    rotation: tuple[Vector, Vector, Vector]
    origin: Vector
    translation: Vector
    near: float
    dilation: float
    antialias: bool
    harmonics: int


def packed(view: Frustum) -> np.ndarray:
    """numba's threads take no nested tuples."""
    lens = [view.width, view.height, view.fx, view.fy, view.cx, view.cy, *view.slope_limits]
    pose = [*view.rotation.flat, *-view.rotation.T @ view.translation, *view.translation]
    return np.array([*lens, *pose, view.near, view.dilation, view.antialias, (view.degree + 1) ** 2 - 1], np.float32)


@inner
def _unpacked(v: np.ndarray) -> Optics:
    lens = v[0], v[1], (v[2], v[3]), (v[4], v[5]), (v[6], v[7], v[8], v[9])
    rotation = (v[10], v[11], v[12]), (v[13], v[14], v[15]), (v[16], v[17], v[18])
    return Optics(*lens, rotation, (v[19], v[20], v[21]), (v[22], v[23], v[24]), v[25], v[26], v[27] > 0, int(v[28]))


@inner
def _dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inner
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inner
def _mix(p: Any, a: Vector, q: Any, b: Vector) -> Vector:
    return p * a[0] + q * b[0], p * a[1] + q * b[1], p * a[2] + q * b[2]


@inner
def _times(rows: Any, a: Vector) -> Vector:
    return _dot(rows[0], a), _dot(rows[1], a), _dot(rows[2], a)


@inner
def _transposed_times(rows: Any, a: Vector) -> Vector:
    return _mix(1.0, _mix(a[0], rows[0], a[1], rows[1]), a[2], rows[2])


@inner
def _row(table: np.ndarray, row: int) -> Any:
    return load(table, row * COUNT)


@inner
def _vector(table: np.ndarray, row: int) -> Vector:
    return _row(table, row), _row(table, row + 1), _row(table, row + 2)


@inner
def _put(table: np.ndarray, row: int, values: Any) -> None:
    for k in range(len(values)):
        store(table, (row + k) * COUNT, values[k])


@inner
def _exchange(view: Optics, arrays: Any, indices: np.ndarray, table: np.ndarray, is_read: bool) -> None:
    """Between the rows `indices` of the six arrays, each [N, C], and the columns of the table."""
    for number in range(6):
        array, first = arrays[number], np.uint64(_FIRST_ROWS[number])
        for k in range(np.uint64(3 * view.harmonics if number == 5 else array.shape[1])):
            for lane in range(COUNT):
                if is_read:
                    table[first + k, lane] = array[indices[lane], k]
                else:
                    array[indices[lane], k] = table[first + k, lane]


@inner
def _geometry(view: Optics, table: np.ndarray) -> Any:
    """x / z, y / z and z; the three scaled axes; and how a pixel's x and y change with a point in the world."""
    x, y, depth = _mix(1.0, _times(view.rotation, _vector(table, _MEAN)), 1.0, view.translation)
    inverse, rows = 1.0 / depth, view.rotation
    slope_x, slope_y, across, down = x * inverse, y * inverse, view.focal[0] * inverse, view.focal[1] * inverse
    u = _mix(across, rows[0], -1.0 * across * clamp(slope_x, view.limits[0], view.limits[1]), rows[2])
    v = _mix(down, rows[1], -1.0 * down * clamp(slope_y, view.limits[2], view.limits[3]), rows[2])
    w, (x, y, z) = _row(table, _ROTATION), _vector(table, _ROTATION + 1)
    two = 2.0 / (w * w + x * x + y * y + z * z + 1e-24)
    a, b, c = exp(_row(table, _SCALE)), exp(_row(table, _SCALE + 1)), exp(_row(table, _SCALE + 2))
    axes = (
        (a * (1.0 - two * (y * y + z * z)), a * two * (x * y + w * z), a * two * (x * z - w * y)),
        (b * two * (x * y - w * z), b * (1.0 - two * (x * x + z * z)), b * two * (y * z + w * x)),
        (c * two * (x * z + w * y), c * two * (y * z - w * x), c * (1.0 - two * (x * x + y * y))),
    )
    return (slope_x, slope_y, depth), axes, u, v


@inner
def _direction(view: Optics, table: np.ndarray) -> tuple[Vector, Any]:
    """From the camera, and the inverse of the distance."""
    way = _mix(1.0, _vector(table, _MEAN), -1.0, view.origin)
    inverse = 1.0 / sqrt(_dot(way, way))
    return (way[0] * inverse, way[1] * inverse, way[2] * inverse), inverse


@compiled
def project(part: int, parts: int, optics: Any, gaussians: Any, ellipses: np.ndarray, boxes: np.ndarray) -> None:
    """A box has the first pixel's x and y, and those past the last. It stays zero for a Gaussian that does not show."""
    view = _unpacked(optics)
    table, found = np.empty((_ROWS, COUNT), np.float32), np.empty((_VARIANCE_Y + 1, COUNT), np.float32)
    indices, start, end = np.empty(COUNT, np.uint64), len(boxes) * part // parts, len(boxes) * (part + 1) // parts
    for first in range(start, end, COUNT):
        for lane in range(COUNT):
            indices[lane] = min(first + lane, end - 1)
        _exchange(view, gaussians, indices, table, True)
        (slope_x, slope_y, depth), axes, u, v = _geometry(view, table)
        across, down = _times(axes, u), _times(axes, v)
        xx, yy, normal = _dot(across, across), _dot(down, down), _cross(across, down)
        bare = _dot(normal, normal)
        inverse = 1.0 / (bare + view.dilation * (xx + yy + view.dilation))
        xx, yy, opacity = xx + view.dilation, yy + view.dilation, 1.0 / (1.0 + exp(-1.0 * _row(table, _OPACITY)))
        if view.antialias:
            opacity = opacity * sqrt(bare * inverse)
        colour = _mix(SH_0, _vector(table, _COLOUR), 0.5, (1.0, 1.0, 1.0))
        values = _basis(*_direction(view, table)[0])
        for k in range(view.harmonics):
            colour = _mix(1.0, colour, values[k], _vector(table, _HARMONICS + 3 * k))
        _put(found, X, (view.focal[0] * slope_x + view.centre[0], view.focal[1] * slope_y + view.centre[1]))
        _put(found, XX, (yy * inverse, -1.0 * _dot(across, down) * inverse, xx * inverse, opacity))
        _put(found, RED, (*colour, depth, xx, yy))
        for lane in range(min(COUNT, end - first)):
            if not (found[DEPTH, lane] > view.near and found[LOG_OPACITY, lane] > LEAST_ALPHA):
                continue
            found[LOG_OPACITY, lane] = math.log(found[LOG_OPACITY, lane])
            room = np.float32(2) * (found[LOG_OPACITY, lane] - np.float32(math.log(LEAST_ALPHA)))
            reach_x, reach_y = math.sqrt(room * found[_VARIANCE_X, lane]), math.sqrt(room * found[_VARIANCE_Y, lane])
            left, right = np.ceil(found[X, lane] - reach_x), np.floor(found[X, lane] + reach_x)
            top, bottom = np.ceil(found[Y, lane] - reach_y), np.floor(found[Y, lane] + reach_y)
            # All are false for NaN.
            if (
                left <= right
                and top <= bottom
                and right >= 0
                and bottom >= 0
                and left < view.width
                and top < view.height
            ):
                n = indices[lane]
                boxes[n, 0], boxes[n, 1] = max(left, 0.0), max(top, 0.0)
                boxes[n, 2], boxes[n, 3] = min(right + 1, view.width), min(bottom + 1, view.height)
                for column in range(DEPTH + 1):
                    ellipses[n, column] = found[column, lane]
                for column in range(RED, BLUE + 1):
                    ellipses[n, column] = max(ellipses[n, column], 0)


@compiled
def project_backward(
    part: int,
    parts: int,
    optics: Any,
    gaussians: Any,
    ellipses: Any,
    shown: Any,
    first_slots: Any,
    slots: Any,
    gradients: Any,
) -> None:
    """Each of the `shown` adds up its slots, one a tile, in their order. `by_x` is the loss's derivative by x."""
    view = _unpacked(optics)
    table, by_table = np.empty((_ROWS, COUNT), np.float32), np.empty((_ROWS, COUNT), np.float32)
    by, conic = np.empty((BLUE + 1, COUNT), np.float32), np.empty((3, COUNT), np.float32)
    by_basis, indices = np.zeros((15, COUNT), np.float32), np.empty(COUNT, np.uint64)
    start, end = len(shown) * part // parts, len(shown) * (part + 1) // parts
    for first in range(start, end, COUNT):
        for lane in range(COUNT):
            indices[lane] = n = shown[min(first + lane, end - 1)]
            summed = broadcast(0.0)
            for slot in range(first_slots[n], first_slots[n + 1]):
                summed += load(slots, slot * (BLUE + 1))  # with the start of the next, which is not used
            store(by_table, 0, summed)
            for column in range(BLUE + 1):
                by[column, lane] = by_table[0, column]
            for k in range(3):
                conic[k, lane] = ellipses[n, XX + k]
                by[RED + k, lane] *= ellipses[n, RED + k] > 0
        _exchange(view, gaussians, indices, table, True)
        (slope_x, slope_y, depth), axes, u, v = _geometry(view, table)
        across, down, inverse = _times(axes, u), _times(axes, v), 1.0 / depth

        (a, b, c), by_conic, by_log_opacity = _vector(conic, 0), _vector(by, XX), _row(by, LOG_OPACITY)
        by_xx, by_yy = -1.0 * _dot(by_conic, (a * a, a * b, b * b)), -1.0 * _dot(by_conic, (b * b, b * c, c * c))
        by_xy = -1.0 * _dot(by_conic, (2.0 * a * b, a * c + b * b, 2.0 * b * c))
        if view.antialias:
            normal = _cross(across, down)
            bare = _dot(normal, normal)
            by_xx += 0.5 * by_log_opacity * (_dot(down, down) / bare - a)
            by_yy += 0.5 * by_log_opacity * (_dot(across, across) / bare - c)
            by_xy = by_xy - by_log_opacity * (_dot(across, down) / bare + b)
        by_across, by_down = _mix(2.0 * by_xx, across, by_xy, down), _mix(2.0 * by_yy, down, by_xy, across)
        by_u, by_v = _transposed_times(axes, by_across), _transposed_times(axes, by_down)
        for k in range(3):
            _put(by_table, _SCALE + k, (by_across[k] * across[k] + by_down[k] * down[k],))
        _put(by_table, _OPACITY, (by_log_opacity / (1.0 + exp(_row(table, _OPACITY))),))

        # Turning by a small angle adds (0, angle / 2) times the quaternion, so its gradient follows from the torque.
        torque = _mix(1.0, _cross(by_u, u), 1.0, _cross(by_v, v))
        real, pure = _row(table, _ROTATION), _vector(table, _ROTATION + 1)
        two = 2.0 / (real * real + _dot(pure, pure) + 1e-24)
        _put(
            by_table, _ROTATION, (-1.0 * two * _dot(torque, pure), *_mix(two * real, torque, two, _cross(torque, pure)))
        )

        is_free_x = (slope_x > view.limits[0]) & (broadcast(view.limits[1]) > slope_x)
        is_free_y = (slope_y > view.limits[2]) & (broadcast(view.limits[3]) > slope_y)
        by_x = view.focal[0] * (_row(by, X) - where(is_free_x, inverse * _dot(by_u, view.rotation[2]), 0.0))
        by_y = view.focal[1] * (_row(by, Y) - where(is_free_y, inverse * _dot(by_v, view.rotation[2]), 0.0))
        by_depth = -1.0 * (_dot(by_u, u) + _dot(by_v, v) + by_x * slope_x + by_y * slope_y)

        by_colour, (direction, nearness) = _vector(by, RED), _direction(view, table)
        values = _basis(*direction)
        _put(by_table, _COLOUR, (SH_0 * by_colour[0], SH_0 * by_colour[1], SH_0 * by_colour[2]))
        for k in range(view.harmonics):
            _put(by_basis, k, (_dot(by_colour, _vector(table, _HARMONICS + 3 * k)),))
            for channel in range(3):
                _put(by_table, _HARMONICS + 3 * k + channel, (values[k] * by_colour[channel],))
        weights = _vector(by_basis, 0) + _vector(by_basis, 3) + _vector(by_basis, 6)
        by_direction = _basis_gradient(weights + _vector(by_basis, 9) + _vector(by_basis, 12), *direction)
        sideways = _mix(1.0, by_direction, -1.0 * _dot(by_direction, direction), direction)
        _put(
            by_table, _MEAN, _mix(inverse, _transposed_times(view.rotation, (by_x, by_y, by_depth)), nearness, sideways)
        )
        _exchange(view, gradients, indices, by_table, False)
