"""The job key `data.format`, apart from the registry so that a job is checked without loading any reader."""

from importlib import import_module
from typing import Any

from pydantic import Field


def format_key(task: str) -> Any:
    def add_choices(schema: dict[str, Any]) -> None:
        schema["enum"] = ["auto", *import_module("raytrain_jobs.data.registry").formats_of(task)]

    return Field(default="auto", json_schema_extra=add_choices)
