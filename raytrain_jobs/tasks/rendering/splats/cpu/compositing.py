"""Blends ellipses front to back. A thread takes whole tiles, and works on blocks of 4 x 4 pixels at a time."""

import math
from typing import Any

import numpy as np

from raytrain_jobs.tasks.common.compiling import compiled, inner
from raytrain_jobs.tasks.common.lanes import any_of, broadcast, exp2, load, store, total, where
from raytrain_jobs.tasks.rendering.splats.cpu.projection import BLUE, DEPTH, GREEN, LOG_OPACITY, RED, XX, XY, YY, X, Y
from raytrain_jobs.tasks.rendering.splats.gaussians import LEAST_ALPHA, LEAST_LIGHT, MOST_ALPHA

_TILE = 32  # its state, of 24 KB, fits the first-level cache
_BLOCKS = _TILE // 4
# A block's state is six runs of 16 numbers. The light is its transmittance, or zero once the pixel is finished.
_LIGHT, _RED, _GREEN, _BLUE, _OPACITY, _LAST, _BLOCK_SIZE = range(0, 7 * 16, 16)
_LANE_X, _LANE_Y = np.tile(np.arange(4, dtype=np.float32), 4), np.repeat(np.arange(4, dtype=np.float32), 4)
_LOG2_E, _LEAST_POWER = np.float32(math.log2(math.e)), math.log2(LEAST_ALPHA)
_LOOK_EVERY = 32


@compiled
def list_by_tile(order: np.ndarray, boxes: np.ndarray, width: int, height: int) -> tuple[np.ndarray, ...]:
    """Each tile's run of `entries`, which name a Gaussian and the slot for its gradient; and each Gaussian's slots."""
    columns = -(-width // _TILE)
    starts, first_slots = np.zeros(columns * -(-height // _TILE) + 1, np.int64), np.zeros(len(boxes) + 1, np.int64)
    for n in range(len(boxes)):
        first_slots[n + 1] = first_slots[n]
        for row in range(boxes[n, 1] // _TILE, -(-boxes[n, 3] // _TILE)):
            for column in range(boxes[n, 0] // _TILE, -(-boxes[n, 2] // _TILE)):
                starts[row * columns + column + 1] += 1
                first_slots[n + 1] += 1
    for tile in range(1, len(starts)):
        starts[tile] += starts[tile - 1]
    ends, entries = starts.copy(), np.empty((starts[-1], 2), np.uint32)
    for n in order:
        slot = first_slots[n]
        for row in range(boxes[n, 1] // _TILE, -(-boxes[n, 3] // _TILE)):
            for column in range(boxes[n, 0] // _TILE, -(-boxes[n, 2] // _TILE)):
                tile = row * columns + column
                entries[ends[tile], 0], entries[ends[tile], 1] = n, slot
                ends[tile] += 1
                slot += 1
    return starts, entries, first_slots


@inner
def _new_state() -> np.ndarray:
    """It starts on a cache line, so that no load spans two."""
    room = np.empty(_BLOCKS**2 * _BLOCK_SIZE + 16, np.float32)
    skipped = -np.int64(room.ctypes.data // 4) % 16
    return room[skipped : skipped + len(room) - 16]


@inner
def _place(x: int, y: int) -> int:
    return ((y >> 2) * _BLOCKS + (x >> 2)) * _BLOCK_SIZE + (y & 3) * 4 + (x & 3)


@inner
def _is_finished(state: np.ndarray) -> bool:
    light = broadcast(0.0)
    for block in range(0, len(state), _BLOCK_SIZE):
        light += load(state, block + _LIGHT)
    return not any_of(light > 0.0)


@inner
def _blocks(first: int, end: int, corner: int) -> tuple[int, int]:
    return max(first - corner, 0) >> 2, (min(end - corner, _TILE) + 3) >> 2


@inner
def _pass_through(power: Any, shows: Any, light: Any) -> tuple[Any, Any, Any]:
    """The alpha, the weight, and the light that is left."""
    alpha = exp2(power)
    alpha = where(shows, where(alpha > MOST_ALPHA, MOST_ALPHA, alpha), 0.0)
    weight = alpha * light
    rest = light - weight
    is_open = rest > LEAST_LIGHT
    return alpha, where(is_open, weight, 0.0), where(is_open, rest, 0.0)


@compiled
def blend(part: int, parts: int, tiles: Any, starts: Any, entries: Any, ellipses: Any, boxes: Any, image: Any) -> None:
    state, (_, height, width) = _new_state(), image.shape
    for tile in tiles[part::parts]:
        top, left = tile // -(-width // _TILE) * _TILE, tile % -(-width // _TILE) * _TILE
        rows, columns = min(_TILE, height - top), min(_TILE, width - left)
        state[:] = 0
        for y in range(rows):
            for x in range(columns):
                state[_place(x, y) + _LIGHT] = 1
        for entry in range(starts[tile], starts[tile + 1]):
            if entry % _LOOK_EVERY == 0 and _is_finished(state):
                break
            n = entries[entry, 0]
            xx, xy = broadcast(-0.5 * _LOG2_E * ellipses[n, XX]), broadcast(-_LOG2_E * ellipses[n, XY])
            yy, peak = broadcast(-0.5 * _LOG2_E * ellipses[n, YY]), broadcast(_LOG2_E * ellipses[n, LOG_OPACITY])
            red, green, blue = broadcast(ellipses[n, RED]), broadcast(ellipses[n, GREEN]), broadcast(ellipses[n, BLUE])
            depth, across = broadcast(ellipses[n, DEPTH]), _blocks(boxes[n, 0], boxes[n, 2], left)
            first_dx = load(_LANE_X, 0) + (left + 4 * across[0] - ellipses[n, X])
            for row in range(*_blocks(boxes[n, 1], boxes[n, 3], top)):
                dy = load(_LANE_Y, 0) + (top + 4 * row - ellipses[n, Y])
                dx, slope, level = first_dx - 4.0, xy * dy, peak + yy * dy * dy
                for column in range(*across):
                    block, dx = (row * _BLOCKS + column) * _BLOCK_SIZE, dx + 4.0
                    power, light = level + dx * (slope + xx * dx), load(state, block + _LIGHT)
                    shows = (power > _LEAST_POWER) & (light > 0.0)
                    if not any_of(shows):
                        continue
                    _, weight, light = _pass_through(power, shows, light)
                    store(state, block + _LIGHT, light)
                    store(state, block + _RED, load(state, block + _RED) + weight * red)
                    store(state, block + _GREEN, load(state, block + _GREEN) + weight * green)
                    store(state, block + _BLUE, load(state, block + _BLUE) + weight * blue)
                    store(state, block + _OPACITY, load(state, block + _OPACITY) + weight)
                    store(state, block + _LAST, load(state, block + _LAST) + weight * depth)
        for channel in range(5):
            for y in range(rows):
                for x in range(columns):
                    image[channel, top + y, left + x] = state[_place(x, y) + _RED + 16 * channel]


@compiled
def blend_backward(
    part: int, parts: int, tiles: Any, starts: Any, entries: Any, ellipses: Any, boxes: Any, images: Any, slots: Any
) -> None:
    """Front to back again. The state has the image's gradient, and its product with all that is still behind."""
    image, by_image = images
    state, (_, height, width) = _new_state(), image.shape
    for tile in tiles[part::parts]:
        top, left = tile // -(-width // _TILE) * _TILE, tile % -(-width // _TILE) * _TILE
        state[:] = 0
        for y in range(min(_TILE, height - top)):
            for x in range(min(_TILE, width - left)):
                place, behind = _place(x, y), np.float32(0)
                for channel in range(4):
                    state[place + _RED + 16 * channel] = by = by_image[channel, top + y, left + x]
                    behind += by * image[channel, top + y, left + x]
                state[place + _LIGHT], state[place + _LAST] = 1, behind
        for entry in range(starts[tile], starts[tile + 1]):
            if entry % _LOOK_EVERY == 0 and _is_finished(state):
                break
            n, slot = entries[entry, 0], entries[entry, 1]
            xx, xy = broadcast(-0.5 * _LOG2_E * ellipses[n, XX]), broadcast(-_LOG2_E * ellipses[n, XY])
            yy, peak = broadcast(-0.5 * _LOG2_E * ellipses[n, YY]), broadcast(_LOG2_E * ellipses[n, LOG_OPACITY])
            red, green, blue = broadcast(ellipses[n, RED]), broadcast(ellipses[n, GREEN]), broadcast(ellipses[n, BLUE])
            by_red = by_green = by_blue = by_peak = sum_x = sum_y = sum_xx = sum_xy = sum_yy = broadcast(0.0)
            across = _blocks(boxes[n, 0], boxes[n, 2], left)
            first_dx = load(_LANE_X, 0) + (left + 4 * across[0] - ellipses[n, X])
            for row in range(*_blocks(boxes[n, 1], boxes[n, 3], top)):
                dy = load(_LANE_Y, 0) + (top + 4 * row - ellipses[n, Y])
                dx, slope, level = first_dx - 4.0, xy * dy, peak + yy * dy * dy
                for column in range(*across):
                    block, dx = (row * _BLOCKS + column) * _BLOCK_SIZE, dx + 4.0
                    power, light = level + dx * (slope + xx * dx), load(state, block + _LIGHT)
                    shows = (power > _LEAST_POWER) & (light > 0.0)
                    if not any_of(shows):
                        continue
                    alpha, weight, light = _pass_through(power, shows, light)
                    r, g, b = load(state, block + _RED), load(state, block + _GREEN), load(state, block + _BLUE)
                    own = weight * (load(state, block + _OPACITY) + r * red + g * green + b * blue)
                    still_behind = load(state, block + _LAST) - own
                    store(state, block + _LIGHT, light)
                    store(state, block + _LAST, still_behind)
                    is_free = (weight > 0.0) & (broadcast(MOST_ALPHA) > alpha)
                    by_power = where(is_free, own - still_behind * alpha / (1.0 - alpha), 0.0)
                    by_red, by_green, by_blue = by_red + weight * r, by_green + weight * g, by_blue + weight * b
                    with_x, with_y = by_power * dx, by_power * dy
                    by_peak, sum_x, sum_y = by_peak + by_power, sum_x + with_x, sum_y + with_y
                    sum_xx, sum_xy, sum_yy = sum_xx + with_x * dx, sum_xy + with_x * dy, sum_yy + with_y * dy
            along_x, along_y = total(sum_x), total(sum_y)
            slots[slot, X] = ellipses[n, XX] * along_x + ellipses[n, XY] * along_y
            slots[slot, Y] = ellipses[n, XY] * along_x + ellipses[n, YY] * along_y
            slots[slot, XX], slots[slot, YY] = total(sum_xx) / -2, total(sum_yy) / -2
            slots[slot, XY], slots[slot, LOG_OPACITY] = -total(sum_xy), total(by_peak)
            slots[slot, RED], slots[slot, GREEN], slots[slot, BLUE] = total(by_red), total(by_green), total(by_blue)
