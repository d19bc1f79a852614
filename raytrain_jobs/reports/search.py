"""Charts of a search."""

from itertools import cycle
from typing import Any

from markupsafe import Markup

from raytrain_jobs.config.section import flatten
from raytrain_jobs.reports.charts import COLOURS, Series, chart
from raytrain_jobs.storage.search import Search

_OF_STATES = {"finished": COLOURS[0], "stopped": COLOURS[1]}


def search_charts(search: Search, job: dict[str, Any]) -> list[Markup]:
    """The trials' curves, and then their scores against each parameter."""
    curves = [Series(trial.curve, colour, trial.name) for trial, colour in zip(search.trials, cycle(COLOURS))]
    scored = [(trial, score) for trial in search.trials if (score := search.score(trial)) is not None]
    charts, settings = [chart(f"{search.metric} of each trial", curves)], flatten(job)
    for key in search.trials[0].params if search.trials else ():
        values = [trial.params[key] for trial, _ in scored]
        is_numeric = all(type(value) in (int, float) for value in values)
        categories = [] if is_numeric else sorted(set(map(str, values)))
        dots = [
            Series(
                [(value if is_numeric else categories.index(str(value)), score)],
                _OF_STATES.get(trial.state, COLOURS[-1]),
                trial.name,
                joined=False,
            )
            for (trial, score), value in zip(scored, values, strict=True)
        ]
        is_log = bool(settings.get(f"tune.space.{key}.log_uniform"))
        charts.append(
            chart(f"best {search.metric} (orange: stopped early)", dots, key, log_x=is_log, categories=categories)
        )
    return charts
