"""Where the objects are: points from a density map, and their matching with the labels."""

import heapq
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import correlate
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow
from scipy.spatial import KDTree
from torch import Tensor

_WINDOW = np.outer([0.5, 1, 0.5], [0.5, 1, 0.5])
"""The share of each block's density that a point in the middle block can claim."""
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def find_points(density: Tensor, reduction: int, size: Sequence[int]) -> Tensor:
    """From [h, w] to [N, 2] on the CPU: x and y inside an image of this height and width. N is the rounded count."""
    # A model that has diverged gets no points for NaN, and at most one for each pixel.
    mass = density.cpu().double().nan_to_num(0, 0, 0).clamp(0, reduction**2).numpy()
    whole, rest = np.divmod(mass, 1)
    in_blocks = np.concatenate([_spread(whole.astype(np.int64)), _gather(rest, round(float(mass.sum() - whole.sum())))])
    return torch.from_numpy((in_blocks * reduction).clip(0, np.subtract(size[::-1], 0.01))).float()


def _spread(counts: np.ndarray) -> np.ndarray:
    """That many points in each block, on a spiral, since the map does not tell where in a block they are."""
    blocks = np.repeat(np.arange(counts.size), counts.ravel())
    ranks, totals = np.arange(len(blocks)) - np.searchsorted(blocks, blocks), counts.ravel()[blocks]
    offsets = 0.5 * np.sqrt(ranks / totals) * np.exp(1j * _GOLDEN_ANGLE * ranks)
    rows, columns = np.divmod(blocks, counts.shape[1])
    return np.stack([columns + offsets.real, rows + offsets.imag], axis=1) + 0.5


def _gather(mass: np.ndarray, count: int) -> np.ndarray:
    """Each point in turn goes where the window holds the most, to the centroid of that, and removes up to 1 of it."""
    reach = len(_WINDOW) // 2
    held, left = correlate(mass, _WINDOW, mode="constant"), np.pad(mass, reach).ravel().tolist()
    width = mass.shape[1] + 2 * reach
    taps = [(y * width + x, float(share), x - reach, y - reach) for (y, x), share in np.ndenumerate(_WINDOW)]
    # A point lowers only the windows that overlap its own, so no others than these can come first.
    fullest = np.argsort(-held, axis=None, kind="stable")[: count * (4 * reach + 1) ** 2]
    rows, columns = np.divmod(fullest, mass.shape[1])
    queue = list(zip((-held.flat[fullest]).tolist(), (rows * width + columns).tolist(), strict=True))
    points: list[tuple[float, float]] = []
    while len(points) < count:
        expected, start = queue[0]
        total = sum([left[start + step] * share for step, share, _, _ in taps])
        if total < -expected * (1 - 1e-9):  # a window's sum is brought up to date only when its turn comes
            heapq.heapreplace(queue, (-total, start))
            continue
        y, x = divmod(start, width)
        centre_x, centre_y = x + 0.5, y + 0.5
        for step, share, right, down in taps:
            claimed = left[start + step] * share
            centre_x, centre_y = centre_x + right * claimed / total, centre_y + down * claimed / total
            left[start + step] -= claimed / max(1, total)
        points.append((centre_x, centre_y))
    return np.array(points).reshape(-1, 2)


def count_matches(found: Tensor, labelled: Tensor, radius: float) -> int:
    """The most pairs of points, both [N, 2], within `radius` of each other, with no point in two pairs."""
    trees = [KDTree(points.cpu().numpy()) for points in (found, labelled)]
    near = trees[0].sparse_distance_matrix(trees[1], radius, output_type="ndarray")
    # As a flow from a source through both sets to a sink. SciPy's own bipartite matching takes minutes on dense crowds.
    lefts, rights = 2 + np.arange(len(found)), 2 + len(found) + np.arange(len(labelled))
    starts = np.concatenate([np.zeros_like(lefts), lefts[near["i"]], rights]).astype(np.int32)
    ends = np.concatenate([lefts, rights[near["j"]], np.ones_like(rights)]).astype(np.int32)
    nodes = 2 + len(found) + len(labelled)
    return int(maximum_flow(csr_array((np.ones_like(starts), (starts, ends)), shape=(nodes, nodes)), 0, 1).flow_value)
