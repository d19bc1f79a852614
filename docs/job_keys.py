"""Prints job-keys.md from the schema: `make docs`."""

import json
from collections.abc import Iterator
from typing import get_args

from raytrain_jobs.config.section import Section, alternatives, is_section
from raytrain_jobs.tasks import TASK_NAMES, find_task

_GROUPS = {
    "All tasks": set(TASK_NAMES),
    "Segmentation and counting": {"segmentation", "counting"},
    **{name.title(): {name} for name in ("segmentation", "counting", "rendering", *TASK_NAMES)},
}


def _choices(schema: dict) -> list[str]:
    own = [*schema.get("enum", []), *_choices(schema.get("items", {}))] if schema else []
    return own + [choice for member in schema.get("anyOf", []) for choice in _choices(member)]


def _rows(section: type[Section], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    schema = section.model_json_schema()["properties"]
    for name, field in section.model_fields.items():
        kinds = list(filter(is_section, alternatives(field.annotation)))
        if len(kinds) > 1:
            yield from _rows_of_kinds(kinds, f"{prefix}{name}.")
        elif kinds:
            yield from _rows(kinds[0], f"{prefix}{name}.")
        else:
            value = None if field.is_required() else field.get_default(call_default_factory=True)
            default = "" if value is None else f"`{json.dumps(value).replace(chr(34), '')}`"
            meaning, choices = field.description or "", _choices(schema[name])
            unnamed = [choice for choice in choices if choice not in ("auto", value) and f"`{choice}`" not in meaning]
            listed = f" From {', '.join(f'`{choice}`' for choice in choices)}." if unnamed else ""
            yield f"`{prefix}{name}`", default, meaning + listed


def _rows_of_kinds(kinds: list[type[Section]], prefix: str) -> Iterator[tuple[str, str, str]]:
    owners: dict[tuple[str, str, str], list[str]] = {}
    every = [name for kind in kinds for name in get_args(kind.model_fields["name"].annotation)]
    for kind in kinds:
        for row in _rows(kind, prefix):
            owners.setdefault(row, []).extend(get_args(kind.model_fields["name"].annotation))
    yield f"`{prefix}name`", "", f"From {', '.join(f'`{name}`' for name in every)}."
    for (key, default, meaning), names in owners.items():
        if key != f"`{prefix}name`":
            yield key, default, meaning if names == every else f"{', '.join(f'`{name}`' for name in names)}: {meaning}"


def page() -> str:
    tasks: dict[tuple[str, str, str], set[str]] = {}
    for name in reversed(TASK_NAMES):
        for row in _rows(find_task({"task": name}).job_type):
            tasks.setdefault(row, set()).add(name)
    lines = [
        "# Job keys",
        "",
        "Generated from the schema by `make docs`. [The job file](job-file.md) explains the format.",
        "Each task's page gives its own defaults for `optimizer`, `schedule` and `train`, which replace those below.",
    ]
    for title, members in _GROUPS.items():
        rows = [
            row
            for row, of in tasks.items()
            if of == members or (of not in _GROUPS.values() and of > members and len(members) == 1)
        ]
        lines += [
            "",
            f"## {title}",
            "",
            "| Key | Default | Meaning |",
            "|---|---|---|",
            *(f"| {' | '.join(row)} |" for row in rows),
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
