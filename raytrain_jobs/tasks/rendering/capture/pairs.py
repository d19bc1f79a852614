"""Which frames of a video are matched with which, by their numbers."""

import math
from itertools import combinations

import numpy as np

_NEIGHBOURS = (1, 2, 3, 4, 6, 9)
_KEY_FRAMES = 24
_LOOP_PAIRS, _LOOP_ANGLE = 4, math.radians(35)
Pair = tuple[int, int]


def neighbour_pairs(total: int) -> list[Pair]:
    return sorted((first, first + gap) for gap in _NEIGHBOURS for first in range(total - gap))


def key_frame_pairs(total: int) -> list[Pair]:
    return [*combinations(range(0, total, max(1, min(8, total // _KEY_FRAMES))), 2)]


def loop_pairs(numbers: list[int], positions: np.ndarray, directions: np.ndarray) -> list[Pair]:
    """Each frame with the nearest that look the same way, from other parts of the video."""
    pairs = set()
    for number, position, direction in zip(numbers, positions, directions, strict=True):
        is_alike = (directions @ direction > math.cos(_LOOP_ANGLE)) & (
            abs(np.array(numbers) - number) > _NEIGHBOURS[-1]
        )
        others = [numbers[n] for n in np.linalg.norm(positions - position, axis=1).argsort() if is_alike[n]]
        pairs |= {(min(number, other), max(number, other)) for other in others[:_LOOP_PAIRS]}
    return sorted(pairs)
