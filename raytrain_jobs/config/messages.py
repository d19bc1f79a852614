"""Turns pydantic's errors into one plain sentence a key."""

import difflib
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain_jobs.config.search import Dimension
from raytrain_jobs.config.section import Section, alternatives, is_section

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "string_unicode": "UTF-8 text; rename the file or folder",
    "string_too_short": "some text",
    "list_type": "a list such as [a, b]",
    "dict_type": "a section of keys",
    "model_type": "a section of keys",
    "model_attributes_type": "a section of keys",
}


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
        return (
            f"{key} is {value}, but does not apply to this {section}.name; remove it, "
            f"or replace the whole section with '{section}={{name: ...}}'."
        )
    siblings = {name.rpartition(".")[2]: name for name in known if name.rpartition(".")[0] == section}
    guesses = [name for name in known if name.rpartition(".")[2] == leaf]
    guesses += [siblings[name] for name in difflib.get_close_matches(leaf.lower(), siblings)]
    if leaf == "learning_rate":
        guesses = ["optimizer.lr"]
    fix = f"did you mean {guesses[0]}?" if guesses else f"use one of {', '.join(siblings)}."
    return f"{key} (set to {value}) is not a job key; {fix}"
