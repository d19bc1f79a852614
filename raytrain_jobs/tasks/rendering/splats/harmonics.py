"""The real spherical harmonics of degrees 1 to 3, in the order and with the signs that splat files have."""

import math
from typing import Any

_ONE = math.sqrt(3 / (4 * math.pi))
_XY, _ZZ = math.sqrt(15 / (4 * math.pi)), math.sqrt(5 / (16 * math.pi))
_OUTER, _XYZ = math.sqrt(35 / (32 * math.pi)), math.sqrt(105 / (4 * math.pi))
_INNER, _ZZZ = math.sqrt(21 / (32 * math.pi)), math.sqrt(7 / (16 * math.pi))


def basis(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Of a unit vector. It takes tensors, and numba compiles it for numbers."""
    xx, yy, zz = x * x, y * y, z * z
    return (
        -_ONE * y,
        _ONE * z,
        -_ONE * x,
        _XY * x * y,
        -_XY * y * z,
        _ZZ * (3 * zz - 1),
        -_XY * x * z,
        _XY / 2 * (xx - yy),
        -_OUTER * y * (3 * xx - yy),
        _XYZ * x * y * z,
        _INNER * y * (1 - 5 * zz),
        _ZZZ * z * (5 * zz - 3),
        _INNER * x * (1 - 5 * zz),
        _XYZ / 2 * z * (xx - yy),
        -_OUTER * x * (xx - 3 * yy),
    )


def basis_gradient(w: Any, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any]:
    """Of the sum of the 15 harmonics with the weights `w`, by x, y and z."""
    flat, rim = x * x - y * y, _INNER * (1 - 5 * z * z)
    by_x = -_ONE * w[2] + _XY * (w[3] * y - w[6] * z + w[7] * x) + _XYZ * z * (w[9] * y + w[13] * x) + rim * w[12]
    by_y = -_ONE * w[0] + _XY * (w[3] * x - w[4] * z - w[7] * y) + _XYZ * z * (w[9] * x - w[13] * y) + rim * w[10]
    by_z = _ONE * w[1] - _XY * (w[4] * y + w[6] * x) + 6 * _ZZ * w[5] * z + _XYZ * (w[9] * x * y + w[13] * flat / 2)
    return (
        by_x - 3 * _OUTER * (2 * w[8] * x * y + w[14] * flat),
        by_y - 3 * _OUTER * (w[8] * flat - 2 * w[14] * x * y),
        by_z - 10 * _INNER * z * (w[10] * y + w[12] * x) + _ZZZ * w[11] * (15 * z * z - 3),
    )
