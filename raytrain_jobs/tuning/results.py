"""What a search leaves beside its record: the table of trials, and the best job."""

import io
import json
import logging
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_jobs.config.loading import set_value
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.console.text import printable
from raytrain_jobs.run_files import BEST_JOB_FILE, TRIALS_TABLE
from raytrain_jobs.storage import records, stored
from raytrain_jobs.storage.folder import cut_to_bytes
from raytrain_jobs.tuning.analysis import effects, verdict
from raytrain_jobs.tuning.study import Study

log = logging.getLogger(__name__)


def write_results(study: Study) -> None:
    folder, search = study.folder, study.search
    search.effects, search.verdict = effects(search), verdict(study.job, search)
    study.record()
    if study.job.tune.repeats and search.state == "finished" and not search.verdict:
        log.warning("tune.repeats gives no verdict: the job as written and a finalist must finish with every seed.")
    if (found := search.verdict) and found.gain <= 0 and found.best == found.finalist:
        log.warning("The job as written is no worse than %s, but no trial has kept it: train it.", BEST_JOB_FILE)
    for run in (records.trial_folder(folder, trial) for trial in (*search.trials, *search.repeats)):
        if run.is_run and records.read_status(run).state == "running":  # Tune ends a trial without warning
            records.record_state(run, "stopped")
    rows = [search.row(trial) | {"score": search.score(trial), "error": trial.error} for trial in search.trials]
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: _column([row.get(name) for row in rows]) for name in names})
    pq.write_table(table, content := io.BytesIO())
    folder.write(TRIALS_TABLE, content.getvalue())
    if best := search.best:
        heading = printable(f"# {best.name} of this search: {search.metric!r} {search.score(best):.6g}")
        folder.write(BEST_JOB_FILE, f"{heading}\n{dump_yaml(_best_job(study, best))}".encode())


def _column(values: list[object]) -> pa.Array:
    """A parameter whose choices are of mixed types is stored as JSON."""
    kinds = {type(value) for value in values if value is not None}
    is_plain = kinds <= {int, float} or kinds in ({str}, {bool})
    return pa.array(values if is_plain else (None if value is None else json.dumps(value) for value in values))


def _best_job(study: Study, best: records.Trial) -> dict[str, Any]:
    """The job as written with the best values. The threads and the precision decide the last bits."""
    values, job = study.values_of(best), study.job
    trained = flatten(stored.stored_values(records.trial_folder(study.folder, best)))
    pinned = {key: trained.get(key) for key in ("data.root", "model.init_from", "train.precision", "run.cpus")}
    placed = {"run.storage": job.run.storage, "run.workers": job.run.worker_range[0]}
    set_value(values, "name", f"{cut_to_bytes(job.name, 190)}-best")
    for key, value in (pinned | placed).items():
        if value is not None:
            set_value(values, key, value)
    return values
