"""Reads a job file, applies `key=value` overrides and the task's defaults, and checks the result."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.messages import explain
from raytrain_jobs.config.own_code import find_own_code
from raytrain_jobs.config.text import read_text
from raytrain_jobs.config.yaml import MOST_BYTES, parse_yaml
from raytrain_jobs.errors import InputError

JobT = TypeVar("JobT", bound=Job)
JobSource = str | os.PathLike[str] | Mapping[str, Any]

_LENGTH_KEYS = {"epochs", "steps"}
# Their overrides are never read as YAML: `name=007` and `data.root=a #1` mean what they say.
_TEXT_KEYS = {"name", "data.root", "data.group_by", "model.init_from", "run.storage"}


def read_job(source: JobSource, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """The job as plain, unchecked values."""
    folders = [Path.cwd()]
    if isinstance(source, Mapping):
        values = copy.deepcopy(dict(source))
    else:
        path = Path(source).expanduser()
        values = parse_yaml(read_text(path, MOST_BYTES), str(path))
        if not isinstance(values, dict):
            raise InputError(f"{path} is not a job file; it needs keys such as `task:` and `data:`.")
        values.setdefault("name", path.stem)
        if path.name == "job.yaml" and any(path.with_name(name).is_file() for name in ("run.json", "search.json")):
            values["name"] = path.absolute().parent.name  # a run's own job file, wherever the folder has moved
            set_value(values, "run.storage", str(path.absolute().parent.parent))
        folders.insert(0, path.absolute().parent)
    for override in overrides:
        key, _, text = override.partition("=")
        if not text or not all(key.split(".")):
            raise InputError(f"{override!r} is not an override; write key=value, as in train.epochs=10.")
        is_text = key in _TEXT_KEYS and (key == "name" or text not in ("none", "null"))
        set_value(values, key, text if is_text else parse_yaml(text, f"The value of {key}"))
    if found := find_own_code(values, folders):
        set_value(values, "run.code", found)
    return values


def set_value(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".", 2 if key.startswith("tune.space.") else -1)  # a space's own keys have dots
    for depth, parent in enumerate(parents, start=1):
        below = values.get(parent)
        if below is not None and not isinstance(below, dict):
            section = ".".join(parents[:depth])
            raise InputError(f"{key} cannot be set, because {section} is {below!r}; set {section} itself.")
        values[parent] = dict(below or {})  # a copy: YAML aliases may share one mapping
        values = values[parent]
    if parents == ["train"] and leaf in _LENGTH_KEYS:
        for length_key in _LENGTH_KEYS:
            values.pop(length_key, None)
    values[leaf] = value


def check_job(job_type: type[JobT], values: Mapping[str, Any], base: Path | None = None) -> JobT:
    """The typed job, with paths made absolute against `base` (by default the working directory)."""
    filled = {"name": str(values.get("task")).rpartition(":")[2], "data": {}, **values}
    for section, defaults in job_type.defaults_for(values).items():
        filled[section] = _with_defaults(values.get(section), defaults)
    try:
        job = job_type.model_validate(filled)
    except ValidationError as error:
        raise InputError(explain(error, job_type, filled)) from None
    job.data.root = _absolute("data.root", job.data.root, base)
    job.run.storage = _absolute("run.storage", job.run.storage, base)
    if job.model.init_from:
        job.model.init_from = _absolute("model.init_from", job.model.init_from, base)
    return job


def _with_defaults(given: Any, defaults: dict[str, Any]) -> Any:
    if given is None:
        return dict(defaults)
    if not isinstance(given, dict):
        return given
    if "name" in defaults and given.get("name", defaults["name"]) != defaults["name"]:
        return given  # another kind than the task's starts from its own defaults
    replaced = _LENGTH_KEYS if _LENGTH_KEYS & given.keys() else set()
    return {**{key: value for key, value in defaults.items() if key not in replaced}, **given}


def _absolute(key: str, path: str, base: Path | None) -> str:
    if "://" not in path:
        return os.path.normpath((base or Path.cwd()) / os.path.expanduser(path))  # noqa: PTH111 (never raises)
    if has_credentials(path):
        raise InputError(f"{key} holds credentials, which would be stored with the run; use the environment.")
    if not path.startswith(("s3://", "gs://")):
        raise InputError(f"{key} is {path!r}, which is not supported; give a folder, or an s3:// or gs:// URI.")
    return path


def has_credentials(text: str) -> bool:
    text = text.replace("gs://anonymous@", "gs://")  # Arrow's form for a public bucket
    return bool(
        re.search(
            r"://[^/@\s]*@|://[^/:\s]+:[^\d\s/][^@\s]*@|[?&][\w-]*(secret|token|key|signature|password)\w*=", text, re.I
        )
    )
