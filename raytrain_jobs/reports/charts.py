"""Charts as SVG. Every run ends with a report, for which matplotlib would take seconds and write to the home folder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup, escape
from numpy.typing import ArrayLike

from raytrain_jobs.console.tables import printable

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
WIDTH, HEIGHT = 400, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 26, 38
_MOST_POINTS = 300
Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    points: Sequence[Point]
    colour: str = COLOURS[0]
    name: str = ""
    joined: bool = True


@dataclass(frozen=True)
class _Axis:
    place: Callable[[float], float]
    ticks: list[tuple[float, str]]


def _axis(values: Sequence[float], start: float, end: float, logarithmic: bool = False) -> _Axis:
    scale: Callable[[float], float] = math.log10 if logarithmic else float
    low, high = scale(min(values)), scale(max(values))
    margin = (high - low) / 25 if high - low > 1e-9 * abs(high) else abs(high) / 10 or 1
    low, high = low - margin, high + margin
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.5)
    ticks = [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    if logarithmic:
        marks = (1,) if high - low > 2 else (1, 2, 5)
        every = (mark * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for mark in marks)
        ticks = [tick for tick in every if low <= scale(tick) <= high] or [min(values), max(values)]
        ticks = ticks[:: 1 + len(ticks) // 7]
    return _Axis(
        lambda value: start + (scale(value) - low) / (high - low) * (end - start), [(t, f"{t:.6g}") for t in ticks]
    )


def thinned(points: ArrayLike) -> list[Point]:
    """The finite ones of [N, 2], or where they are many the means of neighbours."""
    xs, ys = np.asarray(points, float)[np.isfinite(points).all(axis=1)].T
    starts = np.arange(0, len(xs), max(1, -(-len(xs) // _MOST_POINTS)))
    sizes = np.diff(starts, append=len(xs))
    return list(zip(xs[starts + sizes - 1].tolist(), (np.add.reduceat(ys, starts) / sizes).tolist(), strict=True))


def _text(x: float, y: float, text: str, anchor: str = "middle", weight: str = "normal") -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-weight="{weight}">{escape(printable(text))}</text>'
    )


def _line(*ends: float, colour: str, dashes: str = "none") -> str:
    return '<path d="M{:.1f} {:.1f}L{:.1f} {:.1f}"'.format(*ends) + f' stroke="{colour}" stroke-dasharray="{dashes}"/>'


def chart(
    title: str,
    series: Sequence[Series],
    x_title: str = "step",
    *,
    marks: Sequence[float] = (),
    log_x: bool = False,
    categories: Sequence[str] = (),
    diagonal: bool = False,
) -> Markup:
    """`marks` are dashed verticals. With `categories`, x counts them. Empty where there is no finite point."""
    drawn = [(one, points) for one in series if (points := [p for p in one.points if all(map(math.isfinite, p))])]
    if not drawn:
        return Markup()
    xs, ys = ([point[axis] for _, points in drawn for point in points] for axis in (0, 1))
    if diagonal:
        xs = ys = xs + ys
    across = _axis([-0.5, len(categories) - 0.5] if categories else xs, _LEFT, WIDTH - _RIGHT, log_x and min(xs) > 0)
    up, bottom = _axis(ys, HEIGHT - _BOTTOM, _TOP), HEIGHT - _BOTTOM
    parts = [_text(_LEFT, 15, title, "start", "bold"), _text((_LEFT + WIDTH) / 2, HEIGHT - 5, x_title)]
    for value, label in up.ticks:
        parts += [_line(_LEFT, up.place(value), WIDTH - _RIGHT, up.place(value), colour="#e5e7eb")]
        parts += [_text(_LEFT - 5, up.place(value) + 4, label, "end")]
    labelled = [(number, name[: 50 // len(categories) + 1]) for number, name in enumerate(categories)] or across.ticks
    parts += [_text(across.place(value), bottom + 15, label) for value, label in labelled]
    parts += [_line(_LEFT, bottom, WIDTH - _RIGHT, bottom, colour="#9ca3af")]
    for mark in (across.place(mark) for mark in marks):
        parts += (
            [_line(mark, _TOP, mark, bottom, colour="#dc2626", dashes="4 3")] if _LEFT <= mark <= WIDTH - _RIGHT else []
        )
    if diagonal:
        ends = (place for value in (min(xs), max(xs)) for place in (across.place(value), up.place(value)))
        parts += [_line(*ends, colour="#9ca3af", dashes="4 3")]
    for one, points in drawn:
        places = [(across.place(x), up.place(y)) for x, y in (thinned(points) if one.joined else points)]
        parts += [f'<g stroke="{one.colour}" fill="{one.colour}"><title>{escape(printable(one.name))}</title>']
        if one.joined:
            parts += [
                '<polyline fill="none" stroke-width="1.5" points="'
                + " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
                + '"/>'
            ]
        if not one.joined or len(places) <= 20:
            parts += [
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{2 if one.joined else 3}" fill-opacity=".6"/>' for x, y in places
            ]
        parts += ["</g>"]
    style = 'font-family="sans-serif" font-size="12" fill="#374151"'
    return Markup(f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" {style}>{"".join(parts)}</svg>')


def sheet(charts: Sequence[Markup], columns: int = 2) -> bytes:
    """One SVG file of several charts."""
    width, height = columns * WIDTH, max(1, -(-len(charts) // columns)) * HEIGHT
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    cells = (
        f'<svg x="{number % columns * WIDTH}" y="{number // columns * HEIGHT}" {size}>{drawn}</svg>'
        for number, drawn in enumerate(charts)
    )
    top = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">'
    top += '<rect width="100%" height="100%" fill="#fff"/>'
    return f"{top}{''.join(cells)}</svg>".encode()
