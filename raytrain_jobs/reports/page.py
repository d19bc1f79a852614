"""One self-contained HTML page for a run, a comparison of runs, or a search."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle
from typing import Any

import jinja2
from markupsafe import Markup

from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.yaml import dump_yaml
from raytrain_jobs.console.tables import number, printable
from raytrain_jobs.reports.charts import COLOURS, Series, chart
from raytrain_jobs.reports.runs import Run
from raytrain_jobs.reports.search import search_charts
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.recipe import stored_values
from raytrain_jobs.storage.search import SEARCH_FILE, read_search, trial_folder
from raytrain_jobs.storage.status import STATUS_FILE

REPORT_FILE = "report.html"
_SPEED = ("samples_per_second", "data_time", "step_time", "peak_memory_bytes")
_NOT_DRAWN = ("total_samples", "loss_median", "blank_psnr", "baseline_mae", "baseline_rmse", "baseline_nae")
_MOST_MATRIX_CLASSES = 30


@cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    pages.filters["number"] = number
    return pages.get_template("page.html")


def write_report(folder: RunFolder) -> None:
    folder.write(REPORT_FILE, render_page([folder]))


def render_page(folders: Sequence[RunFolder]) -> bytes:
    runs, plots = [], []
    names = [folder.split()[1] for folder in folders]
    for folder, name in zip(folders, names, strict=True):
        label = name if names.count(name) == 1 else folder.root
        if not folder.is_file(SEARCH_FILE):
            runs.append(Run(folder, label))
            continue
        search = read_search(folder)
        plots += search_charts(search, stored_values(folder))[1:]
        trials = (
            Run(trial_folder(folder, t), t.name if len(folders) == 1 else f"{label}/{t.name}") for t in search.trials
        )
        runs += [run for run in trials if run.folder.is_file(STATUS_FILE)]
    content = _of_one(runs[0]) if len(runs) == 1 else _of_several(runs)
    return _template().render(title=", ".join(names), search_plots=plots, **content).encode()


def _curve_sections(runs: list[Run], marks: Sequence[int] = ()) -> dict[str, list[Markup]]:
    def draw(title: str, curves: list[Any]) -> Markup:
        coloured = zip(runs, curves, cycle(COLOURS))
        return chart(title, [Series(points, colour, run.label) for run, points, colour in coloured], marks=marks)

    def of_split(split: str) -> list[Markup]:
        names = dict.fromkeys(name for run in runs for of, name in run.curves if of == split)
        shown = (name for name in names if name not in _NOT_DRAWN + _SPEED)
        first = sorted(shown, key=lambda name: name not in ("loss" if split == "train" else runs[0].status.headline,))
        return [draw(name, [run.curves.get((split, name), []) for run in runs]) for name in first]

    speed, waiting, stepping, memory = ([run.curves.get(("train", name), []) for run in runs] for name in _SPEED)
    waits = [
        [(step, 100 * data / whole) for (step, data), (_, whole) in zip(*pair, strict=True)]
        for pair in zip(waiting, stepping, strict=True)
    ]
    sizes = [[(step, size / 2**30) for step, size in curve] for curve in memory]
    throughput = [draw("samples/s", speed), draw("data wait, % of a step", waits), draw("peak memory, GiB", sizes)]
    sections = {"Validation": of_split("val"), "Training": of_split("train"), "Throughput": throughput}
    return {title: drawn for title, charts in sections.items() if (drawn := list(filter(None, charts)))}


def _of_one(run: Run) -> dict[str, Any]:
    restarts, details = [start.step for start in run.status.starts[1:]], run.validation
    counts = [
        (row["count"], row["predicted"]) for row in details.get("scores", []) if {"count", "predicted"} <= row.keys()
    ]
    return {
        "run": run,
        "restarts": restarts,
        "sections": _curve_sections([run], restarts),
        "table": details.get("table"),
        "matrix": _matrix(details) if details.get("confusion") else None,
        "scatter": chart("predicted count", [Series(counts, joined=False)], "true count", diagonal=True),
        "job": dump_yaml(run.job),
    }


def _matrix(details: dict[str, Any]) -> dict[str, Any]:
    """Each row is a true class, in per cent of its pixels. Of many classes, the commonest are shown."""
    confusion = details["confusion"]
    shown = sorted(sorted(range(len(confusion)), key=lambda index: -sum(confusion[index]))[:_MOST_MATRIX_CLASSES])
    rows = [[100 * confusion[row][column] / max(1, sum(confusion[row])) for column in shown] for row in shown]
    return {
        "names": [details["table"][index]["class"] for index in shown],
        "rows": rows,
        "left_out": len(confusion) - len(shown),
    }


def _of_several(runs: list[Run]) -> dict[str, Any]:
    jobs = [flatten(run.job) for run in runs]
    keys = dict.fromkeys(key for job in jobs for key in job if key != "name")
    differing = [key for key in keys if any(job.get(key) != jobs[0].get(key) for job in jobs)]
    rows = [
        {"run": run.label, "state": run.state, "step": run.status.step, f"best {run.status.headline}": run.best_score}
        | {key: job.get(key) for key in differing}
        for run, job in zip(runs, jobs, strict=True)
    ]
    return {"rows": rows, "colours": COLOURS, "sections": _curve_sections(runs)}
