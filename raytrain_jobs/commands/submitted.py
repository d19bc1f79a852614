"""`status`, `logs`, `stop` and `fetch`: living with a submitted job. They need only the cluster's job server."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raytrain_jobs.commands import transfer
from raytrain_jobs.commands.code_packaging import code_files, working_directory
from raytrain_jobs.commands.guard import command, reading, writing_into
from raytrain_jobs.console.progress import progress_console
from raytrain_jobs.console.status_lines import last_progress, without_status_lines
from raytrain_jobs.console.text import PlainConsole
from raytrain_jobs.errors import InputError, RunError, RunStopped, name_some
from raytrain_jobs.run_files import REPORT_FILE
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import read_search, trial_folder
from raytrain_jobs.storage.weights import weights_file

if TYPE_CHECKING:
    from raytrain_jobs.runtime.ray_jobs import Jobs, Submission

log = logging.getLogger(__name__)

NAME_KEY = "raytrain-jobs/name"
"""In a submission's metadata."""


def _find(run: str, address: str | None) -> tuple["Jobs", "Submission", str]:
    """A name stands for its job that is still going, or else its newest."""
    from raytrain_jobs.runtime.ray_jobs import Jobs, job_server

    jobs = Jobs(url := job_server(address))
    everything = jobs.submissions()
    found = [one for one in everything if one.id == run]
    found = found or [one for one in everything if one.metadata.get(NAME_KEY) == run]
    if not found:
        names = list(dict.fromkeys(one.metadata.get(NAME_KEY, one.id) for one in everything))
        fix = f"it has {name_some(names, 8)}" if names else "it has no jobs, so check --address"
        raise InputError(f"The cluster at {url} has no job with the name or id {run!r}; {fix}.")
    if len(going := [one for one in found if not one.has_ended]) > 1:
        raise InputError(f"{len(going)} jobs named {run!r} are going; give the id: {name_some([j.id for j in going])}.")
    return jobs, (going or found)[0], url


def state_of(submission: "Submission") -> str:
    if submission.status == "STOPPED" or submission.exit_code == RunStopped.exit_code:
        return "stopped"
    return {"SUCCEEDED": "finished", "FAILED": "failed", "PENDING": "starting"}.get(submission.status, "running")


def cause_of_failure(submission: "Submission") -> str:
    message = without_status_lines(submission.message)
    ours = re.search(r"(?ms)^Error: (.*)", message)
    return (ours[1] if ours else message.partition("last available logs")[0][-600:]).strip()


def follow_log(jobs: "Jobs", submission_id: str, url: str, show: Callable[[str], None]) -> "Submission":
    try:
        return jobs.follow(submission_id, lambda text: show(without_status_lines(text)))
    except KeyboardInterrupt:
        to_stop = shlex.join(["raytrain-jobs", "stop", submission_id, "--address", url])
        raise RunStopped(f"No longer following; the job goes on. To stop it: {to_stop}") from None


@dataclass(frozen=True)
class StatusResult:
    submission_id: str
    name: str
    state: str
    """starting, queued, running, finished, stopped or failed."""
    error: str | None
    run: str | None
    """The run folder, as the cluster sees it. This and the fields below are None until the job has told them."""
    waiting_for: str | None
    step: int | None
    """For a search, the sum over its trials."""
    total_steps: int | None
    saved_step: int | None
    seconds_left: float | None
    loss: float | None
    metric: str | None
    score: float | None
    """That metric at the last validation."""
    best: float | None
    trials: dict[str, int]
    """For a search, `ended` and `total`."""


def _status(jobs: "Jobs", submission: "Submission") -> StatusResult:
    progress, state = last_progress(jobs.log(submission.id)), state_of(submission)
    if submission.has_ended:
        progress = progress.model_copy(update={"seconds_left": None, "waiting_for": None})
    return StatusResult(
        submission_id=submission.id,
        name=submission.metadata.get(NAME_KEY, submission.id),
        state=progress.state if state == "running" and (progress.run or NAME_KEY in submission.metadata) else state,
        error=cause_of_failure(submission) if state == "failed" else None,
        **progress.model_dump(exclude={"state"}),
    )


@command
def status(run: str, *, address: str | None = None) -> StatusResult:
    """The state, step, score and time left of a submitted run.

    Args:
        run: The name of a submitted run, or the id that `submit` gave.
        address: The head's dashboard, such as http://head:8265; by default RAY_ADDRESS.
    """
    jobs, submission, _ = _find(run, address)
    return _status(jobs, submission)


@dataclass(frozen=True)
class LogsResult:
    submission_id: str
    state: str
    text: str


@command
def logs(run: str, *, address: str | None = None, follow: bool = False) -> LogsResult:
    """The log of a submitted run.

    Args:
        run: The name of a submitted run, or the id that `submit` gave.
        address: The head's dashboard, such as http://head:8265; by default RAY_ADDRESS.
        follow: Print the log as it grows, and return when the job has ended.
    """
    jobs, submission, url = _find(run, address)
    if not follow:
        return LogsResult(submission.id, state_of(submission), without_status_lines(jobs.log(submission.id)))
    out, parts = PlainConsole(sys.stdout), list[str]()

    def show(text: str) -> None:
        parts.append(text)
        out.print(text, end="")

    with progress_console():
        ending = follow_log(jobs, submission.id, url, show)
    return LogsResult(submission.id, state_of(ending), "".join(parts))


@command
def stop(run: str, *, address: str | None = None) -> StatusResult:
    """Has a submitted run save and stop, and waits for that. Submitting it again continues it.

    Args:
        run: The name of a submitted run, or the id that `submit` gave.
        address: The head's dashboard, such as http://head:8265; by default RAY_ADDRESS.
    """
    with progress_console():
        jobs, submission, _ = _find(run, address)
        if submission.has_ended:
            log.info("%s has already ended.", submission.id)
        else:
            log.info("Waiting for %s to save and stop.", submission.id)
            jobs.stop(submission.id)
        return _status(jobs, jobs.wait(submission.id))


@dataclass(frozen=True)
class FetchResult:
    run: str
    """Where it came from."""
    out: Path
    """A run's or a search's folder, without checkpoints."""
    weights: Path | None
    """The best weights, or before the first validation the last."""
    report: Path
    files: list[Path]


@command
def fetch(run: str, *, address: str | None = None, out: str | os.PathLike[str] | None = None) -> FetchResult:
    """Copies a submitted run's weights, report and history to this machine, also while it trains.

    Args:
        run: The name of a submitted run, the id that `submit` gave, or the run's s3:// or gs:// URI.
        address: The head's dashboard, such as http://head:8265; by default RAY_ADDRESS. A URI needs none.
        out: The folder to write; by default fetched/NAME. An earlier fetch of the same run is brought up to date.
    """
    with progress_console():
        found = None if "://" in run else _find(run, address)
        source = last_progress(found[0].log(found[1].id)).run if found else run
        if source is None:
            fix = "try again once it has started, or give the run's s3:// or gs:// URI"
            raise InputError(f"The log of {run} does not say where its run is; {fix}.")
        with writing_into(out or Path("fetched", RunFolder.at(source).split()[1])) as path:
            destination = transfer.Destination(path, source)
            if found is None:
                _copy(source, destination)
            # A path on this machine may be another folder than that path on the cluster.
            elif "://" not in source or not _try_to_copy(source, destination):
                _copy_through_cluster(found[0], found[1], source, destination)
            destination.finish()
            return _fetched(source, path, destination.names)


def _copy(source: str, destination: transfer.Destination) -> None:
    files = transfer.results_of(RunFolder.at(source))
    while True:
        with reading(source):
            file = next(files, None)
        if file is None:
            return
        destination.add(*file)


def _try_to_copy(source: str, destination: transfer.Destination) -> bool:
    try:
        _copy(source, destination)
    except InputError as error:
        log.info("Fetching through the cluster, as this machine cannot: %s", error)
        destination.names.clear()
        return False
    return True


def _copy_through_cluster(
    jobs: "Jobs", submission: "Submission", source: str, destination: transfer.Destination
) -> None:
    """With the job's own environment, which may be what gives it access, but not its uploads, which may be gone."""
    kept = {key: value for key, value in submission.runtime_env.items() if key not in ("working_dir", "py_modules")}
    kept["env_vars"] = (kept.get("env_vars") or {}) | {transfer.SOURCE: source}
    reader = transfer.LogReader(destination.add)
    with (
        working_directory(code_files({})) as staging,
        jobs.helper_job("fetch", f"python -m {transfer.__name__}", kept | {"working_dir": str(staging)}) as helper,
    ):

        def read(text: str) -> None:
            was_complete = reader.is_complete
            reader.read(text)
            if reader.is_complete and not was_complete:
                jobs.stop(helper)

        ending = jobs.follow(helper, read)
    if not reader.is_complete:
        raise RunError(f"The cluster could not send {source}: {cause_of_failure(ending)}")


def _fetched(source: str, path: Path, names: list[str]) -> FetchResult:
    folder = holder = RunFolder(str(path))
    if folder.is_search and (best := read_search(folder).best):
        holder = trial_folder(folder, best)
    weights = next(filter(holder.exists, map(weights_file, ("best", "last"))), None)
    files = [path / name for name in names]
    return FetchResult(source, path, Path(holder.path(weights)) if weights else None, path / REPORT_FILE, files)
