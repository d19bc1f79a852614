import logging
import os
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.parcel import code_files, read_additions, refuse_secrets, tracker_variables
from raytrain_jobs.commands.train import check_placement
from raytrain_jobs.commands.tune import check_search
from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobSource, has_credentials, read_job, set_value
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.yaml import dump_yaml
from raytrain_jobs.console.messages import progress_console
from raytrain_jobs.console.tables import printable
from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.storage.folder import unique_stamp
from raytrain_jobs.tasks import build_task

log = logging.getLogger(__name__)
_JOB_FILE = "job.yaml"
_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}  # Ray's own 3 seconds are too few to save in


@dataclass(frozen=True)
class SubmitResult:
    submission_id: str
    address: str
    status: str
    """SUCCEEDED; SUBMITTED with `detach`; DRY_RUN."""
    run: str
    """Where the run goes, as the cluster sees it."""
    commands: dict[str, str]
    """The `ray job` commands for its `status`, `logs` and `stop`."""
    entrypoint: str
    runtime_env: dict[str, Any]
    files: list[str]
    """What its working directory holds."""
    job: dict[str, Any]


@command
def submit(
    job: JobSource,
    *overrides: str,
    address: str | None = None,
    runtime_env: str | os.PathLike[str] | None = None,
    tune: bool = False,
    detach: bool = False,
    dry_run: bool = False,
    fresh: bool = False,
    take_over: bool = False,
) -> SubmitResult:
    """Runs a job on a Ray cluster through the Jobs API, and follows its log. Submitting it again continues the run.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`.
        address: The head's dashboard, such as http://head:8265; by default RAY_ADDRESS.
        runtime_env: A YAML file of additions to Ray's runtime environment, such as pip packages.
        tune: Search the job's `tune` section instead of training it.
        detach: Return once the job is submitted.
        dry_run: Only return what would be sent.
        fresh: Set an existing run of this name aside, and start again.
        take_over: On object storage, take the run from a driver that is still alive.
    """
    from raytrain_jobs.runtime.ray_jobs import Jobs, check_runtime_env

    with progress_console() as console:
        values, checked = _checked_job(job, overrides, tune)
        additions = read_additions(Path(runtime_env).expanduser()) if runtime_env else {}
        check_runtime_env(additions)
        url, files = _job_server(address, dry_run), code_files(values)
        # Overrides are written into the job file, so no text of the user's is ever part of a command.
        flags = [flag for flag, is_set in (("--fresh", fresh), ("--take-over", take_over)) if is_set]
        identity = f"{re.sub(r'[^A-Za-z0-9]+', '-', checked.name).strip('-')[:40] or 'job'}-{unique_stamp()}"
        result = SubmitResult(
            submission_id=identity,
            address=url,
            status="DRY_RUN",
            run=_run_location(checked),
            commands={
                verb: shlex.join(["ray", "job", verb, "--address", url, identity])
                for verb in ("status", "logs", "stop")
            },
            entrypoint=" ".join(["python -m raytrain_jobs", "tune" if tune else "train", _JOB_FILE, *flags]),
            runtime_env=additions
            | {"env_vars": _VARIABLES | tracker_variables(checked.run.trackers) | (additions.get("env_vars") or {})},
            files=[_JOB_FILE, *files],
            job=values,
        )
        if dry_run:
            return result
        jobs = Jobs(url)
        with tempfile.TemporaryDirectory(prefix="raytrain-jobs-") as staging:
            Path(staging, _JOB_FILE).write_text(dump_yaml(values), "utf-8")
            for name, source in files.items():
                Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, Path(staging, name))
            jobs.submit(identity, result.entrypoint, result.runtime_env | {"working_dir": staging})
        log.info("Submitted %s to %s.", identity, url)
        if detach:
            return replace(result, status="SUBMITTED")
        try:
            ending = jobs.follow(identity, lambda text: console.print(printable(text), end=""))
        except KeyboardInterrupt:
            raise RunStopped(f"No longer following; the job goes on. To stop it: {result.commands['stop']}") from None
    if ending.status == "STOPPED" or ending.exit_code == RunStopped.exit_code:
        raise RunStopped("The job was stopped. Submitting it again continues the run.")
    if ending.status != "SUCCEEDED":
        errors = re.findall(r"(?ms)^Error: (.*)", ending.message) or [
            ending.message.partition("last available logs")[0][-600:]
        ]
        raise (InputError if ending.exit_code == InputError.exit_code else RunError)(
            f"The job failed on the cluster: {errors[0].strip()}"
        )
    return replace(result, status=ending.status)


def _checked_job(job: JobSource, overrides: tuple[str, ...], tune: bool) -> tuple[dict[str, Any], Job]:
    """The job to send. Its data need not be on this machine."""
    values = read_job(job, overrides)
    task = build_task(values)
    check_placement(task.job)
    if tune:
        check_search(task, values)
    for key, name in references(values).items():
        import_own(key, name, task.job.run.code)
    if task.job.run.address:
        raise InputError(
            f"run.address is {task.job.run.address}, but a submitted job runs where --address says; remove it."
        )
    refuse_secrets(values, "the job")
    checked = flatten(task.job.model_dump())
    for key in ("data.root", "model.init_from", "run.storage"):  # the cluster has another working directory
        if checked[key]:
            set_value(values, key, checked[key])
        if checked[key] and "://" not in checked[key]:
            log.warning("%s is %s; every node of the cluster needs that folder.", key, checked[key])
    values["run"].pop("code", None)
    return values | {"name": task.job.name}, task.job


def _run_location(job: Job) -> str:
    path, mark, options = job.run.storage.partition("?") if "://" in job.run.storage else (job.run.storage, "", "")
    return f"{path.rstrip('/')}/{quote(job.name) if '://' in path else job.name}{mark}{options}"


def _job_server(address: str | None, may_lack: bool) -> str:
    given = (address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or "").rstrip("/")
    if may_lack and not given:
        return "http://HEAD:8265"
    if has_credentials(given if "://" in given else f"http://{given}"):
        raise InputError("--address holds credentials; give the token in RAY_AUTH_TOKEN.")
    if not re.match(r"https?://\w|\S+:\d+$", given) or re.match(r"ray://|.*:6379$", given):
        problem = f"is {given!r}" if given else "is missing"
        raise InputError(
            f"--address {problem}; give the head's dashboard, such as http://HEAD:8265, or set RAY_ADDRESS to it."
        )
    return given if "://" in given else f"http://{given}"
