"""Reads a job file, applies `key=value` overrides and the task's defaults, and checks the result."""

import copy
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.messages import explain
from raytrain_jobs.config.text import read_text
from raytrain_jobs.errors import InputError

JobT = TypeVar("JobT", bound=Job)
JobSource = str | os.PathLike[str] | Mapping[str, Any]

_LENGTH_KEYS = {"epochs", "steps"}
# Their overrides are never read as YAML: `name=007` and `data.root=a #1` mean what they say.
_TEXT_KEYS = {"name", "data.root", "run.storage"}
# A web page gives no-break spaces where YAML needs real ones.
_PASTED_SPACES = re.compile(r"^[ \u00a0]+|(?<=[:,])\u00a0", re.MULTILINE)


class _DatesAsText(SafeConstructor):
    """A run may be called 2026-01-31."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str, source: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _DatesAsText
    try:
        return reader.load(_PASTED_SPACES.sub(lambda match: " " * len(match[0]), text))
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = "indent with spaces, not tabs" if "\\t" in problem else "correct it, or put text in quotes"
        where = f", line {mark.line + 1}," if mark else ""
        raise InputError(f"{source}{where} is not valid YAML ({problem}); {fix}.") from error


def dump_yaml(values: Mapping[str, Any]) -> str:
    writer, text = YAML(), io.StringIO()
    writer.default_flow_style = None
    writer.width = 110
    writer.dump(dict(values), text)
    return text.getvalue()


def read_job(source: JobSource, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """The job as plain, unchecked values."""
    if isinstance(source, Mapping):
        values = copy.deepcopy(dict(source))
    else:
        path = Path(source).expanduser()
        values = parse_yaml(read_text(path), str(path))
        if not isinstance(values, dict):
            raise InputError(f"{path} is not a job file; it needs keys such as `task:` and `data:`.")
        values.setdefault("name", path.stem)
    for override in overrides:
        _apply_override(values, override)
    return values


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, _, text = override.partition("=")
    *parents, leaf = key.split(".")
    if not text or not all([*parents, leaf]):
        raise InputError(f"{override!r} is not an override; write key=value, as in train.epochs=10.")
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
    values[leaf] = text if key in _TEXT_KEYS else parse_yaml(text, f"The value of {key}")


def check_job(job_type: type[JobT], values: Mapping[str, Any], base: Path | None = None) -> JobT:
    """The typed job, with paths made absolute against `base` (by default the working directory)."""
    filled = {"name": values.get("task"), "data": {}, **values}
    for section, defaults in job_type.defaults_for(values).items():
        filled[section] = _with_defaults(values.get(section), defaults)
    try:
        job = job_type.model_validate(filled)
    except ValidationError as error:
        raise InputError(explain(error, job_type, filled)) from None
    job.data.root = _absolute("data.root", job.data.root, base)
    if not job.run.storage.startswith(("s3://", "gs://")):
        job.run.storage = _absolute("run.storage", job.run.storage, base)
    elif "@" in job.run.storage:
        raise InputError("run.storage holds credentials, which would be stored with the run; use the environment.")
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
    if "://" in path:
        raise InputError(f"{key} is {path!r}, which is not supported; give a local or mounted folder.")
    return os.path.normpath((base or Path.cwd()) / os.path.expanduser(path))  # noqa: PTH111 (never raises)


def require_data_folder(job: Job) -> None:
    if not Path(job.data.root).is_dir():
        raise InputError(f"data.root is {job.data.root}, which is not a folder; point it at your data set.")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
