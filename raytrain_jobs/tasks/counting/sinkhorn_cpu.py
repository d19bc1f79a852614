"""One image's Sinkhorn iterations, compiled. A point reaches only a window of cells, whose rows are vectors."""

import math
from typing import Any

import numpy as np

from raytrain_jobs.tasks.common.compiling import compiled, inner
from raytrain_jobs.tasks.common.lanes import COUNT, broadcast, load, store, total


@inner
def _axis(place: float, cells: int, window: Any, costs: Any, factors: Any) -> int:
    """Fills in the window's costs and Gaussian factors along one axis, and returns its first cell."""
    side, reduction, regularisation, _ = window
    first = min(max(round(place / reduction - side / 2), 0), cells - side)
    for cell in range(side):
        costs[cell] = (place - (first + cell + 0.5) * reduction) ** 2
        factors[cell] = math.exp(-costs[cell] / regularisation)
    return first


@compiled
def _kernel(points: Any, shape: Any, window: Any, lift: float, times_cost: bool) -> Any:
    """Each point's first cell, and its weights: [N, side, side rounded up to whole vectors]."""
    side, most_cost = window[0], window[3]
    starts = np.empty(len(points), np.int64)
    weights = np.zeros((len(points), side, -(-side // COUNT) * COUNT), np.float32)
    x_costs, y_costs, columns, rows = np.empty(side), np.empty(side), np.empty(side), np.empty(side)
    for point in range(len(points)):
        left = _axis(points[point, 0], shape[1], window, x_costs, columns)
        starts[point] = _axis(points[point, 1], shape[0], window, y_costs, rows) * shape[1] + left
        for y in range(side):
            for x in range(side):
                cost = y_costs[y] + x_costs[x]
                weights[point, y, x] = lift * rows[y] * columns[x] * (cost if times_cost else 1) * (cost < most_cost)
    return starts, weights


@inner
def _gather(weights: Any, point: int, start: int, width: int, cells: Any) -> Any:
    (_, side, pitch), sums = weights.shape, broadcast(0.0)
    for x in range(0, pitch, COUNT):
        for y in range(side):
            sums += load(weights, (point * side + y) * pitch + x) * load(cells, start + y * width + x)
    return total(sums)


@inner
def _scatter(weights: Any, point: int, start: int, width: int, cells: Any, value: float) -> None:
    _, side, pitch = weights.shape
    for x in range(0, pitch, COUNT):
        for y in range(side):
            place = start + y * width + x
            store(cells, place, load(cells, place) + load(weights, (point * side + y) * pitch + x) * value)


@compiled
def solve(shares: Any, points: Any, window: Any, iterations: int, limits: Any) -> Any:
    """`v`, flat, and the cost. `shares` is [h, w], and `points` is [N, 2] with N > 0; both are float32.

    `window` is (side in cells, reduction, regularisation, the cost that underflows),
    and `limits` is (lift, delta, converged).
    """
    (lift, delta, converged), size, width = limits, shares.size, shares.shape[1]
    starts, weights = _kernel(points, shares.shape, window, lift, False)
    # A window's last vector may reach past the last cell, with weights of zero.
    wanted, sums, v, next_v = np.zeros((4, size + 2 * COUNT), np.float32)
    u, next_u = np.full((2, len(points)), 1 / len(points), np.float32)
    wanted[:size], v[:size] = shares.ravel(), 1 / size
    lifted_mass, floor = np.float32(lift * u[0]), np.float32(lift * delta)
    for point in range(len(points)):
        _scatter(weights, point, starts[point], width, sums, u[point])
    for iteration in range(1, iterations + 1):
        v_sums, u_sum = broadcast(0.0), np.float32(0)
        for cell in range(0, size, COUNT):
            scales = load(wanted, cell) * lift / (load(sums, cell) + floor)
            v_sums += scales
            store(next_v, cell, scales)
            store(sums, cell, broadcast(0.0))
        for point in range(len(points)):  # both products in one pass, while the point's weights are in the cache
            next_u[point] = lifted_mass / (_gather(weights, point, starts[point], width, next_v) + floor)
            u_sum += next_u[point]
            _scatter(weights, point, starts[point], width, sums, next_u[point])
        if not math.isfinite(u_sum + total(v_sums)):
            break
        u, next_u, v, next_v = next_u, u, next_v, v
        if iteration % 10 == 0:
            errors = broadcast(0.0)
            for cell in range(0, size, COUNT):
                error = load(wanted, cell) - load(v, cell) * (load(sums, cell) / lift)
                errors += error * error
            if not total(errors) > converged:
                break
    cost, weights = 0.0, _kernel(points, shares.shape, window, lift, True)[1]
    for point in range(len(points)):
        cost += u[point] * (_gather(weights, point, starts[point], width, v) / lift)
    return v[:size], cost
