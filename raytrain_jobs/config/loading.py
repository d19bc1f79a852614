"""Reads a job file, applies `key=value` overrides and the task's defaults, and checks the result."""

import copy
import difflib
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.own_code import find_own_code
from raytrain_jobs.config.search import Dimension
from raytrain_jobs.config.section import Section, alternatives, is_section
from raytrain_jobs.config.text_files import MOST_BYTES, parse_yaml, read_text
from raytrain_jobs.errors import InputError
from raytrain_jobs.run_files import JOB_FILE, SEARCH_FILE, STATUS_FILE

JobT = TypeVar("JobT", bound=Job)
JobSource = str | os.PathLike[str] | Mapping[str, Any]
_LENGTH_KEYS = {"epochs", "steps"}
# Their overrides are never read as YAML: `name=007` and `data.root=a #1` mean what they say.
_TEXT_KEYS = {"name", "data.root", "data.group_by", "model.init_from", "run.storage"}
_DOTTED_NAMES = ("tune.space.", "run.label_selector.", "run.resources.")  # whose own keys have dots
_CREDENTIALS = re.compile(
    r"(?i)://[^/@\s]*@|://[^/:\s]+:[^\d\s/][^@\s]*@|[?&][\w-]*(secret|token|key|signature|password)\w*="
)
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "string_unicode": "UTF-8 text; rename the file or folder",
    "string_too_short": "some text",
    "list_type": "a list such as [a, b]",
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "a section of keys"),
}


class KeysNotApplying(InputError):
    """Some of a job's keys belong to another kind of their section, or have no effect beside its other values."""

    keys: list[str]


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
        if path.name == JOB_FILE and any(path.with_name(name).is_file() for name in (STATUS_FILE, SEARCH_FILE)):
            values["name"] = path.absolute().parent.name  # a run's own job file, wherever the folder has moved
            set_value(values, "run.storage", str(path.absolute().parent.parent))
        folders.insert(0, path.absolute().parent)
    for override in overrides:
        key, _, text = override.partition("=")
        if not text or not all(key.split(".")):
            raise InputError(f"{override!r} is not an override; write key=value, as in train.epochs=10.")
        is_text = key in _TEXT_KEYS and (key == "name" or text not in ("none", "null"))
        is_text |= text.startswith("*")  # a glob; an override has no anchor that it could be an alias of
        set_value(values, key, text if is_text else parse_yaml(text, f"The value of {key}"))
    if found := find_own_code(values, folders):
        set_value(values, "run.code", found)
    return values


def set_value(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".", 2 if key.startswith(_DOTTED_NAMES) else -1)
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
    for section in ("optimizer", "schedule"):
        if isinstance(given := filled.get(section), dict) and "factory" in given:
            filled[section] = {"name": "custom"} | given
    for section, defaults in job_type.defaults_for(values).items():
        filled[section] = _with_defaults(filled.get(section), defaults)
    job = _validated(job_type, filled)
    for change in job.train.changes:
        job_at(job, change.step)
    job.data.root = _absolute("data.root", job.data.root, base)
    job.run.storage = _absolute("run.storage", job.run.storage, base)
    if job.model.init_from:
        job.model.init_from = _absolute("model.init_from", job.model.init_from, base)
    return job


def _validated(job_type: type[JobT], values: dict[str, Any]) -> JobT:
    try:
        return job_type.model_validate(values)
    except ValidationError as error:
        problem, known = explain(error, job_type, values), set(dotted_keys(job_type))
        unused = [
            key
            for detail in error.errors()
            if (key := _dotted_key(detail, values)) in known
            and (detail["type"] == "extra_forbidden" or detail.get("ctx", {}).get("is_unused"))
        ]
    if not unused:
        raise InputError(problem)
    refusal = KeysNotApplying(problem)
    refusal.keys = unused
    raise refusal


def job_at(job: JobT, step: int) -> JobT:
    """With the `train.changes` that hold once `step` steps have been taken."""
    if not (changes := [change for change in job.train.changes if change.step <= step]):
        return job
    values = job.model_dump()
    for change in changes:
        for key, value in change.values.items():
            set_value(values, key, value)
    try:
        return _validated(type(job), values)
    except InputError as error:
        raise InputError(f"With train.changes, from step {changes[-1].step} on: {error}") from None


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
    return bool(_CREDENTIALS.search(text.replace("gs://anonymous@", "gs://")))  # Arrow's form for a public bucket


def explain(error: ValidationError, job_type: type[Section], values: dict[str, Any]) -> str:
    by_key: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_dotted_key(detail, values), []).append(detail)
    known = list(dict.fromkeys(dotted_keys(job_type)))
    searched = {key.rpartition(".")[0] for key in by_key if key.startswith("tune.space.")}
    known += [f"{key}.{kind}" for key in searched for kind in Dimension.model_fields]
    # A union also complains about a whole list in which one item is wrong.
    deepest = [key for key in by_key if not any(other.startswith(f"{key}[") for other in by_key)]
    return "\n".join(_sentence(key, by_key[key], known) for key in deepest)


def dotted_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in filter(is_section, alternatives(field.annotation)):
            yield from dotted_keys(kind, f"{prefix}{name}.")


def _dotted_key(detail: ErrorDetails, values: Any) -> str:
    """Follows the error's location through the input, leaving out pydantic's names of union members."""
    key, location = "", detail["loc"]
    for position, part in enumerate(location, start=1):
        is_last = position == len(location)
        if isinstance(values, list) and isinstance(part, int):
            key, values = f"{key}[{part}]", values[part]
        elif isinstance(values, dict) and part in values and (is_last or part != values.get("name")):
            key, values = f"{key}.{part}", values[part]
        elif is_last and detail["type"] == "missing":
            key = f"{key}.{part}"
    if detail["type"] == "key":
        key = f"{key}.{detail['ctx']['key']}"
    return key.lstrip(".")


def _sentence(key: str, details: list[ErrorDetails], known: list[str]) -> str:
    first = details[0]
    value = reprlib.repr(first["input"])
    match first["type"]:
        case "key":
            return f"{key} {first['msg']}."
        case "missing":
            return f"{key} is missing; add it to the job file, or pass {key}=VALUE."
        case "extra_forbidden" | "invalid_key":
            return _unknown_key(key, value, known)
        case "union_tag_invalid":
            return f"{key}.name is {first['ctx']['tag']!r}; use one of {first['ctx']['expected_tags']}."
        case "union_tag_not_found":
            return f"{key}.name is missing; add it to the job file."
    return f"{key} is {value}, but must be {' or '.join(dict.fromkeys(map(_expected, details)))}."


def _expected(detail: ErrorDetails) -> str:
    if detail["type"] in _EXPECTED:
        return _EXPECTED[detail["type"]]
    message = re.sub(r"^(Input should be|Value error,) | after validation.*", "", detail["msg"])
    return message.replace("List should have", "a list of")


def _unknown_key(key: str, value: str, known: list[str]) -> str:
    section, _, leaf = key.rpartition(".")
    if key in known:
        fix = f"remove it, or replace the whole section with '{section}={{name: ...}}'"
        return f"{key} is {value}, but does not apply to this {section}.name; {fix}."
    siblings = {name.rpartition(".")[2]: name for name in known if name.rpartition(".")[0] == section}
    guesses = [name for name in known if name.rpartition(".")[2] == leaf]
    guesses += [siblings[name] for name in difflib.get_close_matches(leaf.lower(), siblings)]
    if leaf == "learning_rate":
        guesses = ["optimizer.lr"]
    fix = f"did you mean {guesses[0]}?" if guesses else f"use one of {', '.join(siblings)}."
    return f"{key} (set to {value}) is not a job key; {fix}"


def with_its_reading(stored: dict[str, Any]) -> dict[str, Any]:
    """The values of a stored job. Before release 0.3 there was no `data.reading`, and one way to read."""
    if stored.get("task") in ("counting", "rendering", "segmentation") and isinstance(stored.get("data"), dict):
        return stored | {"data": {"reading": 1} | stored["data"]}
    return stored
