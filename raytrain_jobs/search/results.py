"""What a search leaves: trials.parquet, plot.svg, report.html and best.yaml."""

import io
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_jobs.config.loading import set_value
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.yaml import dump_yaml
from raytrain_jobs.console.tables import printable
from raytrain_jobs.reports.charts import sheet
from raytrain_jobs.reports.page import write_report
from raytrain_jobs.reports.search import search_charts
from raytrain_jobs.search.study import Study
from raytrain_jobs.storage.folder import cut_to_bytes
from raytrain_jobs.storage.recipe import stored_values
from raytrain_jobs.storage.search import Trial, trial_folder
from raytrain_jobs.storage.status import STATUS_FILE, read_status, update_status

BEST_FILE = "best.yaml"


def write_results(study: Study) -> None:
    folder, search = study.folder, study.search
    for run in (trial_folder(folder, trial) for trial in search.trials):
        if run.is_file(STATUS_FILE) and read_status(run).state == "running":  # Tune ends a trial without warning
            update_status(run, state="stopped")
    rows = [search.row(trial) | {"score": search.score(trial), "error": trial.error} for trial in search.trials]
    table = pa.table({name: _column([row[name] for row in rows]) for name in rows[0]} if rows else {})
    pq.write_table(table, content := io.BytesIO())
    folder.write("trials.parquet", content.getvalue())
    folder.write("plot.svg", sheet(list(filter(None, search_charts(search, study.job.model_dump())))))
    write_report(folder)
    if best := search.best:
        heading = printable(f"# {best.name} of this search: {search.metric!r} {search.score(best):.6g}")
        folder.write(BEST_FILE, f"{heading}\n{dump_yaml(_best_job(study, best))}".encode())


def _column(values: list[Any]) -> pa.Array:
    """A parameter whose choices are of mixed types is stored as JSON."""
    kinds = {type(value) for value in values if value is not None}
    is_plain = kinds <= {int, float} or kinds in ({str}, {bool})
    return pa.array(values if is_plain else map(json.dumps, values))


def _best_job(study: Study, best: Trial) -> dict[str, Any]:
    """The job as written with the best values. The threads and the precision decide the last bits."""
    values, job = study.values_of(best), study.job
    trained = flatten(stored_values(trial_folder(study.folder, best)))
    pinned = {key: trained.get(key) for key in ("data.root", "model.init_from", "train.precision", "run.cpus")}
    placed = {
        "name": f"{cut_to_bytes(job.name, 190)}-best",
        "run.storage": job.run.storage,
        "run.workers": job.run.worker_range[0],
    }
    for key, value in (pinned | placed).items():
        if value is not None:
            set_value(values, key, value)
    return values
