"""`submit`, with its code packaging: this package, the user's own modules and Ray's runtime environment."""

import ast
import logging
import os
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import resolve_name
from pathlib import Path
from typing import Any
from urllib.parse import quote

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.training import check_settings
from raytrain_jobs.commands.tune import check_search
from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobSource, has_credentials, read_job, set_value
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text_files import MOST_BYTES, dump_yaml, parse_yaml, read_text
from raytrain_jobs.console.progress import progress_console
from raytrain_jobs.errors import InputError, RunError, RunStopped, explained
from raytrain_jobs.run_files import JOB_FILE
from raytrain_jobs.storage.folder import unique_stamp
from raytrain_jobs.tasks import build_task

log = logging.getLogger(__name__)

_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}  # Ray's own 3 seconds are too few to save in
_VERBS = ("status", "logs", "stop")
_PACKAGE = Path(__file__).parent.parent
_SECRET_NAME = re.compile(
    r"(?i)secret|passw|credentials?$|(^|[_.])(token|(api|access|private|account)_?key(_id)?)$"
    r"|^env_vars\..*(_key|_pass|_pwd|_pat|connection_string)$"
)
_CREDENTIALS_FILE = "GOOGLE_APPLICATION_CREDENTIALS"  # a path, not a secret
_TRACKER_PLACES = {
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
    "wandb": ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE", "WANDB_BASE_URL"),
}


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
        with tempfile.TemporaryDirectory(prefix="raytrain-jobs-") as staging:
            Path(staging, JOB_FILE).write_text(dump_yaml(values), "utf-8")
            for name, source in files.items():
                Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, Path(staging, name))
            jobs.submit(identity, result.entrypoint, result.runtime_env | {"working_dir": staging})
        log.info("Submitted %s to %s.", identity, url)
        if detach:
            return replace(result, status="SUBMITTED")
        try:
            ending = jobs.follow(identity, lambda text: console.print(text, end=""))
        except KeyboardInterrupt:
            raise RunStopped(f"No longer following; the job goes on. To stop it: {result.commands['stop']}") from None
    if ending.status == "STOPPED" or ending.exit_code == RunStopped.exit_code:
        raise RunStopped("The job was stopped. Submitting it again continues the run.")
    if ending.status != "SUCCEEDED":
        ours = re.search(r"(?ms)^Error: (.*)", ending.message)
        cause = ours[1] if ours else ending.message.partition("last available logs")[0][-600:]
        kind = InputError if ending.exit_code == InputError.exit_code else RunError
        raise kind(f"The job failed on the cluster: {cause.strip()}")
    return replace(result, status=ending.status)


def _checked_job(job: JobSource, overrides: tuple[str, ...], tune: bool) -> tuple[dict[str, Any], Job]:
    """The job to send. Its data need not be on this machine."""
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


def _job_server(address: str | None, may_lack: bool) -> str:
    given = (address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or "").rstrip("/")
    if may_lack and not given:
        return "http://HEAD:8265"
    if has_credentials(given if "://" in given else f"http://{given}"):
        raise InputError("--address holds credentials; give the token in RAY_AUTH_TOKEN.")
    if not re.match(r"https?://\w|\S+:\d+$", given) or re.match(r"ray://|.*:6379$", given):
        problem = f"is {given!r}" if given else "is missing"
        fix = "give the head's dashboard, such as http://HEAD:8265, or set RAY_ADDRESS to it"
        raise InputError(f"--address {problem}; {fix}.")
    return given if "://" in given else f"http://{given}"


def tracker_variables(trackers: Sequence[str]) -> dict[str, str]:
    """Where this shell says that the job's trackers are."""
    names = (name for tracker in trackers for name in _TRACKER_PLACES.get(tracker, ()))
    variables = {name: os.environ[name] for name in names if name in os.environ}
    refuse_secrets(variables, "your environment")
    return variables


def code_files(values: Mapping[str, Any]) -> dict[str, Path]:
    """By their place in the job's working directory."""
    own = (path for path in sorted(_PACKAGE.rglob("*")) if path.suffix in (".py", ".html"))
    files = {path.relative_to(_PACKAGE.parent).as_posix(): path for path in own}
    for name in references(values).values():
        _add_module(name.partition(":")[0], files)
    return files


def _add_module(name: str, files: dict[str, Path]) -> None:
    """With the packages above it, and what it imports. Installed libraries are left to the cluster."""
    parts = name.split(".")
    if not (root := _own_folder_of(parts[0])):
        return
    for depth in range(1, len(parts) + 1):
        base = root.joinpath(*parts[:depth])
        for path in (base / "__init__.py", base.with_suffix(".py")):
            place = path.relative_to(root)
            if path.is_file() and files.setdefault(place.as_posix(), path) is path:
                for imported in _imports(path, ".".join(place.parts[:-1])):
                    _add_module(imported, files)


def _own_folder_of(top: str) -> Path | None:
    if top in sys.stdlib_module_names or top == _PACKAGE.name:
        return None
    folders = [Path(entry).absolute() for entry in sys.path]
    holders = [at for at in folders if (at / f"{top}.py").is_file() or (at / top / "__init__.py").is_file()]
    holder = next(iter(holders + [folder for folder in folders if (folder / top).is_dir()]), None)
    if holder is None or holder.name in ("site-packages", "dist-packages"):
        return None
    return None if holder.is_relative_to(sysconfig.get_path("purelib")) else holder


def _imports(path: Path, package: str) -> Iterator[str]:
    with explained((SyntaxError, ImportError), f"Cannot follow the imports of {path}", "correct it"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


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
