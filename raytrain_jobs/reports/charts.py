"""Charts as SVG, by pygal. Every run ends with a report, and matplotlib would take seconds and write to $HOME."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pygal
from markupsafe import Markup, escape
from numpy.typing import ArrayLike
from pygal.style import Style

from raytrain_jobs.config.section import flatten
from raytrain_jobs.console.text import printable
from raytrain_jobs.storage.records import Search

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
WIDTH, HEIGHT = 400, 230
_MOST_POINTS = 300
_SERIES = re.compile(r'<g class="series serie-(\d+)[^"]*">')
_LOOK = {"width": WIDTH, "height": HEIGHT, "margin": 6, "spacing": 4, "show_legend": False, "js": [], "dots_size": 2.5}
_STYLE = {"background": "#fff", "font_family": "sans-serif", "title_font_size": 12, "guide_stroke_color": "#d1d5db"}
Point = tuple[float, float]
Ticks = dict[float, str]


@dataclass(frozen=True)
class Series:
    points: Sequence[Point]
    colour: str = COLOURS[0]
    name: str = ""
    joined: bool = True
    dashed: bool = False


def thinned(points: ArrayLike) -> list[Point]:
    """The finite ones of [N, 2], or where they are many the means of neighbours."""
    xs, ys = np.asarray(points, float)[np.isfinite(points).all(axis=1)].T
    starts = np.arange(0, len(xs), max(1, -(-len(xs) // _MOST_POINTS)))
    sizes = np.diff(starts, append=len(xs))
    return list(zip(xs[starts + sizes - 1].tolist(), (np.add.reduceat(ys, starts) / sizes).tolist(), strict=True))


def chart(
    title: str, series: Sequence[Series], x_title: str = "step", marks: Sequence[float] = (), ticks: Ticks | None = None
) -> Markup:
    """`marks` are dashed verticals, and `ticks` label the x axis. Empty where there is no finite point."""
    drawn = [(one, points) for one in series if (points := [p for p in one.points if all(map(math.isfinite, p))])]
    if not drawn:
        return Markup()
    xs, ys = ([point[axis] for _, points in drawn for point in points] for axis in (0, 1))
    lines = [Series([(x, min(ys)), (x, max(ys))], "#dc2626", dashed=True) for x in marks if min(xs) <= x <= max(xs)]
    drawn += [(line, list(line.points)) for line in lines]
    style = Style(colors=[one.colour for one, _ in drawn], major_guide_stroke_color="#d1d5db", **_STYLE)
    plot = pygal.XY(title=printable(title), x_title=printable(x_title), style=style, max_scale=6, **_LOOK)
    plot.value_formatter = plot.x_value_formatter = "{:.6g}".format
    plot.x_labels = ticks and [{"value": x, "label": printable(label)} for x, label in ticks.items()]
    for one, points in drawn:
        dots, stroke = not one.joined or (len(points) <= 20 and not one.dashed), {"width": 1.5}
        options = {"stroke": one.joined, "stroke_style": stroke | ({"dasharray": "4 3"} if one.dashed else {})}
        plot.add(printable(one.name), thinned(points) if one.joined else points, show_dots=dots, **options)
    plot.uuid = f"{zlib.crc32(ascii((title, x_title, drawn)).encode()):08x}"  # so that a run gives the same page again
    # pygal's tooltips need a script, and a report has none. A browser shows a <title> by itself.
    svg = re.sub(r"(?s)<\?xml.*?>|<script.*?</script>|<!--.*?-->", "", plot.render(is_unicode=True))
    names = [escape(printable(one.name)) for one, _ in drawn]
    return Markup(_SERIES.sub(lambda group: f"{group[0]}<title>{names[int(group[1])]}</title>", svg))


def sheet(charts: Sequence[Markup], columns: int = 2) -> bytes:
    """One SVG file of several charts."""
    width, height = columns * WIDTH, max(1, -(-len(charts) // columns)) * HEIGHT
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    cells = (
        f'<svg x="{number % columns * WIDTH}" y="{number // columns * HEIGHT}" {size}>{drawn}</svg>'
        for number, drawn in enumerate(charts)
    )
    top = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">'
    return f"{top}{''.join(cells)}</svg>".encode()


_OF_STATES = {"finished": COLOURS[0], "stopped": COLOURS[1]}


def search_charts(search: Search, job: dict[str, Any]) -> list[Markup]:
    """The trials' curves, and then their scores against each parameter, or after PBT each parameter's course."""
    curves = [Series(trial.curve, colour, trial.name) for trial, colour in zip(search.trials, cycle(COLOURS))]
    colours = {series.name: series.colour for series in curves}
    curves += [
        Series(one.given_up, colours[one.trial], f"{one.trial}, given up", dashed=True) for one in search.takeovers
    ]
    charts, settings = [chart(f"{search.metric} of each trial", curves)], flatten(job)
    if search.takeovers:
        return charts + _schedule_charts(search, settings)
    for key in dict.fromkeys([*search.effects, *(key for trial in search.trials for key in trial.params)]):
        having = [trial for trial in search.trials if key in trial.params]
        scored = [(trial, score) for trial in having if (score := search.score(trial)) is not None]
        values = [trial.params[key] for trial, _ in scored]
        ticks: Ticks = {}
        if not all(type(value) in (int, float) for value in values):
            ticks = dict(enumerate(categories := sorted(set(map(str, values)))))
            values = [categories.index(str(value)) for value in values]
        elif settings.get(f"tune.space.{key}.log_uniform") and min(values, default=0) > 0:
            values = list(map(math.log10, values))
            ticks = {x: f"{10**x:.2g}" for x in np.linspace(min(values), max(values), 5).tolist()}
        dots = [
            Series([(value, score)], _OF_STATES.get(trial.state, COLOURS[-1]), trial.name, joined=False)
            for (trial, score), value in zip(scored, values, strict=True)
        ]
        charts.append(chart(f"best {search.metric} (orange: stopped early)", dots, key, ticks=ticks or None))
    return charts


def _schedule_charts(search: Search, settings: dict[str, Any]) -> list[Markup]:
    if (best := search.best) is None:
        return []
    charts = []
    for key in best.params:
        values: dict[int, Any] = {0: search.first_params(best).get(key, settings.get(key))}
        values |= {change["step"]: change["values"][key] for change in best.changes if key in change["values"]}
        if all(type(value) in (int, float) for value in values.values()):
            spans = zip(values.items(), [*list(values)[1:], best.step], strict=True)
            points = [(step, value) for (start, value), end in spans for step in (start, end)]
            charts.append(chart(f"{key} on the way to {best.name}", [Series(points, name=best.name)]))
    return charts
