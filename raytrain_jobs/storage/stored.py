"""What a run learns from, as stored in its folder: job.yaml and the list of samples."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

from raytrain_jobs import run_files
from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobT, check_job, with_its_reading
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text_files import dump_yaml, parse_yaml
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.storage.folder import RunFolder, csv_bytes, unique_stamp
from raytrain_jobs.storage.weights import weights_source

log = logging.getLogger(__name__)

_MAY_CHANGE = ("name", "data.root", "data.skip_faulty", "train.epochs", "train.steps")
"""What `data.skip_faulty` leaves out shows in the list of samples."""

SampleNames = dict[str, list[str]]
LabelChecksums = dict[str, dict[str, int]]
"""By split and sample name."""


def write_job(run: RunFolder, job: Job) -> None:
    run.write(run_files.JOB_FILE, dump_yaml(job.model_dump()).encode())


def write_samples(run: RunFolder, samples: SampleNames, labels: LabelChecksums) -> None:
    run.write_json(run_files.SAMPLES_FILE, samples)
    run.write_json(run_files.LABELS_FILE, labels)


def write_skipped(run: RunFolder, faults: Sequence[tuple[str, str]]) -> None:
    if faults:
        run.write(run_files.SKIPPED_FILE, csv_bytes([{"sample": sample, "fault": fault} for sample, fault in faults]))


def read_stored_job(run: RunFolder, job_type: type[JobT]) -> JobT:
    if not run.exists(run_files.JOB_FILE):
        raise InputError(f"{run.path(run_files.JOB_FILE)} is missing; restore it, or start again with --fresh.")
    return check_job(job_type, stored_values(run))


def stored_values(run: RunFolder) -> dict[str, Any]:
    if not run.exists(run_files.JOB_FILE):
        return {}
    values = parse_yaml(run.read(run_files.JOB_FILE).decode(errors="replace"), run.path(run_files.JOB_FILE))
    return with_its_reading(values) if isinstance(values, dict) else {}


def in_stored_reading(values: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """A job's values, with the `data.reading` of the older run or search that it is about to continue."""
    before = stored_values(folder) if folder.is_run or folder.is_search else {}
    is_older = before.get("task") == values.get("task") and flatten(before).get("data.reading") == 1
    has_learned = folder.is_search or folder.list(run_files.CHECKPOINTS) or folder.list(run_files.WEIGHTS)
    if not (is_older and has_learned) or "reading" in values["data"]:
        return values
    log.info("It goes on reading its data as the release that began it did (data.reading); --fresh reads it anew.")
    return values | {"data": values["data"] | {"reading": 1}}


def job_changes(before: Job, now: Job, step: int) -> list[str]:
    """Of a run that has taken `step` steps. The `train.changes` that are still to come are free."""
    old, new = (flatten(job.model_dump(exclude={"tune"})) for job in (before, now))
    for values in (old, new):
        values["train.changes"] = [change for change in values["train.changes"] if change["step"] < step]
    return differences(old, new, _MAY_CHANGE)


def differences(old: dict[str, Any], new: dict[str, Any], may_change: tuple[str, ...]) -> list[str]:
    return [
        f"{key} was {_shown(old, key)} and is now {_shown(new, key)}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and key not in may_change and not key.startswith("run.")
    ]


def refusal(folder: RunFolder, changes: list[str], kind: str = "run") -> InputError:
    listed = "".join(f"\n  {change}" for change in changes)
    return InputError(
        f"{folder.root} holds a different {kind}:{listed}\n"
        f"Choose another name (name=...), or pass --fresh, which sets the old {kind} aside and deletes nothing."
    )


def _shown(values: dict[str, Any], key: str) -> str:
    return "unset" if values.get(key) is None else repr(values[key])


def sample_changes(run: RunFolder, samples: SampleNames) -> list[str]:
    changes = []
    for split, before in run.read_json(run_files.SAMPLES_FILE, dict[Literal["train", "val"], list[str]]).items():
        now = samples[split]
        added, removed = sorted(set(now) - set(before)), sorted(set(before) - set(now))
        changes += [f"the {split} split gained {name_some(added)}"] if added else []
        changes += [f"the {split} split lost {name_some(removed)}"] if removed else []
        if before != now and not added and not removed:
            changes.append(f"the {split} split is in another order")
    return changes


def label_changes(run: RunFolder, labels: LabelChecksums) -> list[str]:
    """None can be told for a run of release 0.1, which kept no checksums."""
    changes = []
    known = run.read_json(run_files.LABELS_FILE, LabelChecksums) if run.exists(run_files.LABELS_FILE) else {}
    for split, before in known.items():
        if changed := [name for name, now in labels.get(split, {}).items() if before.get(name, now) != now]:
            changes.append(f"the {split} labels of {name_some(changed)} have changed")
    return changes


def _needed(key: str, location: str, folder: RunFolder) -> InputError:
    return InputError(
        f"{key} is {location}, but starting {folder.location} anew would move that; nothing has been moved. "
        "Give the new run another name (name=...)."
    )


def set_aside(run: RunFolder, job: Job) -> None:
    """Renames a run or a search, to make room for `job`."""
    storage, name = run.split()
    if run.list():
        for key, location in (("model.init_from", job.model.init_from), ("data.root", job.data.root)):
            if location and run.holds(RunFolder.at(location)):
                raise _needed(key, location, run)
        target = f"{name}.{unique_stamp()}"
        storage.move(name, target, last=(run_files.STATUS_FILE, run_files.SEARCH_FILE))
        log.warning("The old run is now at %s.", storage.child(target).location)


def keep_earlier_results(run: RunFolder, job: Job) -> None:
    """Makes room for a start from step 0 without losing weights that have no checkpoint."""
    if run.list(run_files.WEIGHTS):
        if job.model.init_from:
            folder, name = weights_source(job.model.init_from)
            if any(run.child(part).holds(folder.child(name)) for part in (run_files.WEIGHTS, run_files.CHECKPOINTS)):
                raise _needed("model.init_from", job.model.init_from, run)
        target = f"{run_files.EARLIER}/{unique_stamp()}"
        for name in run_files.RESULTS:
            run.move(name, f"{target}/{name}")
        log.warning("No checkpoint can be used, so the run starts over. Its results are in %s.", run.path(target))
