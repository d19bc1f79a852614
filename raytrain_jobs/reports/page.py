"""One self-contained HTML page for a run, a comparison of runs, or a search."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle
from typing import Any

import jinja2
from markupsafe import Markup

from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.console.text import number, printable
from raytrain_jobs.reports.charts import COLOURS, Point, Series, chart, search_charts, sheet
from raytrain_jobs.reports.run_reader import RunReader
from raytrain_jobs.run_files import PLOT_FILE, REPORT_FILE
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import (
    Search,
    read_search,
    trial_folder,
)
from raytrain_jobs.storage.stored import stored_values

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
    runs, plots, searches = [], [], []
    names = [folder.split()[1] for folder in folders]
    for folder, name in zip(folders, names, strict=True):
        label = name if names.count(name) == 1 else folder.root
        if not folder.is_search:
            runs.append(RunReader(folder, label))
            continue
        search = read_search(folder)
        plots += search_charts(search, stored_values(folder))[0 if search.takeovers else 1 :]
        searches.append(_of_search(search))
        prefix = "" if len(folders) == 1 else f"{label}/"
        trials = (RunReader(trial_folder(folder, trial), prefix + trial.name) for trial in search.trials)
        runs += [run for run in trials if run.folder.is_run]
    content = _of_one(runs[0]) if len(runs) == 1 else _of_several(runs)
    return _template().render(title=", ".join(names), search_plots=plots, searches=searches, **content).encode()


def _of_search(search: Search) -> dict[str, Any]:
    return {
        "verdict": search.verdict,
        "repeats": [{"run": one.name, "state": one.state, search.metric: search.score(one)} for one in search.repeats],
        "effects": [{"parameter": key, "explains, %": round(100 * share)} for key, share in search.effects.items()],
        "takeovers": [
            {"step": one.step, "trial": one.trial, "took the weights of": one.donor} | one.params
            for one in search.takeovers
        ],
    }


def _curve_sections(runs: list[RunReader], marks: Sequence[int] = ()) -> dict[str, list[Markup]]:
    def draw(title: str, curves: list[list[Point]]) -> Markup:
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
    sections = {"Validation": of_split("val"), "Training": of_split("train"), "Callbacks": of_split("callback")}
    sections["Throughput"] = throughput
    return {title: drawn for title, charts in sections.items() if (drawn := list(filter(None, charts)))}


def _of_one(run: RunReader) -> dict[str, Any]:
    restarts, details = [start.step for start in run.status.starts[1:]], run.validation
    scores = details.get("scores", [])
    counts = [(row["count"], row["predicted"]) for row in scores if {"count", "predicted"} <= row.keys()]
    diagonal = Series(sorted((count, count) for count, _ in counts), "#9ca3af", dashed=True)
    return {
        "run": run,
        "restarts": restarts,
        "sections": _curve_sections([run], restarts),
        "table": details.get("table"),
        "matrix": _matrix(details) if details.get("confusion") else None,
        "scatter": chart("predicted count", [Series(counts, joined=False), diagonal], "true count"),
        "job": dump_yaml(run.job),
    }


def _matrix(details: dict[str, Any]) -> dict[str, Any]:
    """Each row is a true class, in per cent of its pixels. Of many classes, the commonest are shown."""
    confusion = details["confusion"]
    shown = sorted(sorted(range(len(confusion)), key=lambda index: -sum(confusion[index]))[:_MOST_MATRIX_CLASSES])
    rows = [[100 * confusion[row][column] / max(1, sum(confusion[row])) for column in shown] for row in shown]
    names = [details["table"][index]["class"] for index in shown]
    return {"names": names, "rows": rows, "left_out": len(confusion) - len(shown)}


def _of_several(runs: list[RunReader]) -> dict[str, Any]:
    jobs = [flatten(run.job) for run in runs]
    keys = dict.fromkeys(key for job in jobs for key in job if key != "name")
    differing = [key for key in keys if any(job.get(key) != jobs[0].get(key) for job in jobs)]
    rows = [
        {"run": run.label, "state": run.state, "step": run.status.step, f"best {run.status.headline}": run.best_score}
        | {key: job.get(key) for key in differing}
        for run, job in zip(runs, jobs, strict=True)
    ]
    return {"rows": rows, "colours": COLOURS, "sections": _curve_sections(runs)}


def write_search_report(folder: RunFolder) -> None:
    folder.write(PLOT_FILE, sheet(list(filter(None, search_charts(read_search(folder), stored_values(folder))))))
    write_report(folder)
