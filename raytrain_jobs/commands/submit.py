"""`submit`: the job and the runtime environment that it sends, and its check of the cluster."""

import inspect
import json
import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from raytrain_jobs.commands.code_packaging import code_files, libraries_imported, working_directory
from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.submitted import NAME_KEY, cause_of_failure, follow_log, state_of
from raytrain_jobs.commands.training import check_settings
from raytrain_jobs.commands.tune import check_search
from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobSource, has_credentials, read_job, set_value
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text_files import MOST_BYTES, dump_yaml, parse_yaml, read_text
from raytrain_jobs.console import status_lines
from raytrain_jobs.console.progress import progress_console
from raytrain_jobs.errors import InputError, RunError, RunStopped, name_some
from raytrain_jobs.run_files import JOB_FILE
from raytrain_jobs.runtime import node_survey
from raytrain_jobs.runtime.placement import Node, Placement
from raytrain_jobs.runtime.ray_features import require_features
from raytrain_jobs.runtime.requirements import Installed, Needs, install_command
from raytrain_jobs.storage.folder import unique_stamp
from raytrain_jobs.storage.trackers.forwarding import TRACKER_DESTINATIONS
from raytrain_jobs.tasks import build_task

if TYPE_CHECKING:
    from raytrain_jobs.runtime.ray_jobs import Jobs

log = logging.getLogger(__name__)

_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "60", status_lines.SWITCH: "1"}  # Ray's 3 seconds are too few to save in
_VERBS = ("status", "logs", "stop")
_SECRET_NAME = re.compile(
    r"(?i)secret|passw|credentials?$|(^|[_.])(token|(api|access|private|account)_?key(_id)?)$"
    r"|^env_vars\..*(_key|_pass|_pwd|_pat|connection_string)$"
)
_CREDENTIALS_FILE = "GOOGLE_APPLICATION_CREDENTIALS"  # a path, not a secret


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
    from raytrain_jobs.runtime.ray_jobs import Jobs, check_runtime_env, job_server

    with progress_console() as console:
        values, checked = job_to_send(job, overrides, tune)
        additions = read_additions(Path(runtime_env).expanduser()) if runtime_env else {}
        check_runtime_env(additions)
        url, files = job_server(address, dry_run), code_files(values)
        # Overrides are written into the job file, so no text of the user's is ever part of a command.
        flags = [flag for flag, is_set in (("--fresh", fresh), ("--take-over", take_over)) if is_set]
        identity = f"{re.sub(r'[^A-Za-z0-9]+', '-', checked.name).strip('-')[:40] or 'job'}-{unique_stamp()}"
        variables = _VARIABLES | tracker_variables(checked.run.trackers) | (additions.get("env_vars") or {})
        result = SubmitResult(
            submission_id=identity,
            address=url,
            status="DRY_RUN",
            run=_run_location(checked),
            commands={verb: shlex.join(["ray", "job", verb, "--address", url, identity]) for verb in _VERBS},
            entrypoint=" ".join(["python -m raytrain_jobs", "tune" if tune else "train", JOB_FILE, *flags]),
            runtime_env=additions | {"env_vars": variables},
            files=[JOB_FILE, *files],
            job=values,
        )
        if dry_run:
            return result
        jobs = Jobs(url)
        if not tune:  # whose trials have a fixed size
            require_features(checked.run, jobs.ray_version)
        require_installed(jobs, checked, Needs.of(checked, tune, sorted(libraries_imported(files))), additions)
        with working_directory(files) as staging:
            (staging / JOB_FILE).write_text(dump_yaml(values), "utf-8")
            sent = result.runtime_env | {"working_dir": str(staging)}
            names = dict.fromkeys((NAME_KEY, "job_name"), checked.name)  # the dashboard shows the second
            jobs.submit(identity, result.entrypoint, sent, names)
        log.info("Submitted %s to %s.", identity, url)
        if detach:
            return replace(result, status="SUBMITTED")
        ending = follow_log(jobs, identity, url, lambda text: console.print(text, end=""))
    if (state := state_of(ending)) == "stopped":
        raise RunStopped("The job was stopped. Submitting it again continues the run.")
    if state == "failed":
        kind = InputError if ending.exit_code == InputError.exit_code else RunError
        raise kind(f"The job failed on the cluster: {cause_of_failure(ending)}")
    return replace(result, status=ending.status)


def require_installed(jobs: "Jobs", job: Job, needs: Needs, additions: dict[str, Any]) -> None:
    """On the node that drives the job, and on those that could hold a worker."""
    log.info("Checking what the cluster's nodes have installed.")
    question = {node_survey.QUESTION: json.dumps({"distributions": needs.distributions, "modules": needs.modules})}
    environment = additions | {"env_vars": (additions.get("env_vars") or {}) | question}
    with jobs.helper_job("check", shlex.join(["python", "-c", inspect.getsource(node_survey)]), environment) as helper:
        ending, lines = jobs.wait(helper), jobs.log(helper).splitlines()
    nodes = [json.loads(line.removeprefix(node_survey.MARK)) for line in lines if line.startswith(node_survey.MARK)]
    if not nodes:
        fix = "correct --runtime-env" if additions else "its nodes need a `python` that has Ray"
        raise InputError(f"The cluster cannot start a job ({ending.message.strip()[-600:]}); {fix}.")
    worker, places, wanted = Placement(job.run, use_gpu=job.run.gpu is True), dict[str, set[str]](), list[str]()
    for node in nodes:
        if node["is_driver"] or worker.room_on(Node(node["resources"], node["labels"])):
            problems, requirements = needs.lacking(Installed(node["python"], node["versions"], node["modules"]))
            wanted += requirements
            for problem in problems:
                places.setdefault(problem, set()).add(node["address"])
    if places:
        listed = "".join(f"\n  {problem} (on {name_some(sorted(where), 3)})" for problem, where in places.items())
        fixes = [f"In the nodes' image, run: {install_command(wanted)}"] if wanted else []
        if wanted and not any(problem.startswith(("Python ", "ray ")) for problem in places):
            fixes.append("Or list those under `pip:` in a file, and give it as --runtime-env.")
        else:
            fixes.append("A job cannot bring its own Python or Ray; those are the cluster's.")
        raise InputError(f"The cluster lacks what the job needs, and nothing was sent:{listed}\n" + "\n".join(fixes))


def job_to_send(job: JobSource, overrides: tuple[str, ...], tune: bool = False) -> tuple[dict[str, Any], Job]:
    """Checked, and with absolute paths. Its data need not be on this machine."""
    values = read_job(job, overrides)
    task = build_task(values)
    check_settings(task.job)
    if tune:
        check_search(task, values)
    for key, name in references(values).items():
        import_own(key, name, task.job.run.code)
    if address := task.job.run.address:
        raise InputError(f"run.address is {address}, but a submitted job runs where --address says; remove it.")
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


def tracker_variables(trackers: Sequence[str]) -> dict[str, str]:
    """Where this shell says that the job's trackers are."""
    names = (name for tracker in trackers for name in TRACKER_DESTINATIONS.get(tracker, ()))
    variables = {name: os.environ[name] for name in names if name in os.environ}
    refuse_secrets(variables, "your environment")
    return variables


def read_additions(path: Path) -> dict[str, Any]:
    values = parse_yaml(read_text(path, MOST_BYTES), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a Ray runtime environment; it needs keys such as `pip:` or `env_vars:`.")
    if "working_dir" in values:
        raise InputError(f"{path} sets working_dir, which holds the job; list your folders under py_modules.")
    variables = values.get("env_vars") or {}
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise InputError(f"env_vars in {path} must give text for each name; put numbers in quotes.")
    refuse_secrets(values, str(path))
    return values


def refuse_secrets(values: Mapping[str, Any], source: str) -> None:
    for key, value in flatten(values).items():
        is_named = isinstance(value, str) and _SECRET_NAME.search(key) and not key.endswith(_CREDENTIALS_FILE)
        if is_named or has_credentials(str(value).replace("ssh://git@", "ssh://")):
            raise InputError(
                f"{key} in {source} looks like a secret, and Ray shows what it is sent in its logs and dashboard; "
                "give it to the cluster's nodes, as a role or in their own environment."
            )
