"""The public interface as a list of facts. A later release may add facts, and must keep each one.

python -m tests.release.interface > tests/fixtures/release-VERSION/interface.txt
"""

import dataclasses
import inspect
import json
import typing
from importlib import import_module

import raytrain_jobs
from raytrain_jobs import extend
from raytrain_jobs.cli.arguments import app
from raytrain_jobs.tasks import find_task

TASKS = ("counting", "rendering", "segmentation")
# What docs/extending.md names.
_TASK_MEMBERS = (
    "job_type root resolve training_samples scoring_samples collate build_model parameter_groups adapt step evaluate "
    "tally summarise preview"
)
_LIMITS = ("type", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems")


def _signature(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    for place, one in enumerate(parameters):
        where = "" if one.kind is one.KEYWORD_ONLY else f" at {place}"
        default = "" if one.default is one.empty else f" = {one.default!r}"
        yield f"{name}: {one.kind.description} {one.name}{where}{default}"
    yield f"{name}: requires {[one.name for one in parameters if one.default is one.empty]}"


def _functions():
    for name in raytrain_jobs.__all__:
        member = getattr(raytrain_jobs, name)
        yield f"raytrain_jobs.{name}"
        if inspect.isfunction(member):
            yield from _signature(name, member)
            if dataclasses.is_dataclass(result := typing.get_type_hints(member)["return"]):
                yield from (f"{name}: result {field.name}" for field in dataclasses.fields(result))
        elif inspect.isclass(member):
            yield f"{name}: derives from {member.__base__.__name__}, exit status {member.exit_code}"
    for task in TASKS:
        loop = import_module(f"raytrain_jobs.tasks.{task}").train_loop_per_worker
        yield from _signature(f"tasks.{task}.train_loop_per_worker", loop)


def _flags():
    for name in (name for name in app if not name.startswith("-")):
        for place, argument in enumerate(app[name].assemble_argument_collection()):
            info = argument.field_info
            default = "" if info.default is info.empty else f" = {info.default!r}"
            shown = " ".join(argument.names) if info.kind is info.KEYWORD_ONLY else f"{info.name} at {place}"
            yield f"raytrain-jobs {name}: {shown}{default}"


def _extend():
    for name in extend.__all__:
        member = getattr(extend, name)
        yield f"extend.{name}"
        if inspect.isfunction(member) or dataclasses.is_dataclass(member):
            yield from _signature(f"extend.{name}", member)
    for kind, names in ((extend.Task, _TASK_MEMBERS), (extend.ImageTask, f"{_TASK_MEMBERS} predict_image")):
        yield f"extend.{kind.__name__}: abstract {sorted(kind.__abstractmethods__)}"
        for name in names.split():
            member = getattr(kind, name)
            yield f"extend.{kind.__name__}.{name}"
            if inspect.isfunction(member):
                yield from _signature(f"extend.{kind.__name__}.{name}", member)
    yield from _signature("extend.Job.trained_groups", extend.Job.trained_groups)


def _keys(key, schema, definitions):
    schema = definitions[schema["$ref"].rpartition("/")[2]] | schema if "$ref" in schema else schema
    if "default" in schema and "properties" not in schema:
        yield f"{key} = {json.dumps(schema['default'])}"
    for member in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from _keys(key, member, definitions)
    yield from (f"{key} takes {json.dumps(choice)}" for choice in schema.get("enum", []))
    if "enum" not in schema and (limits := {name: schema[name] for name in _LIMITS if name in schema}):
        yield f"{key} takes {json.dumps(limits)}"
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from _keys(f"{key}[]", inner, definitions)
    kind = schema.get("properties", {}).get("name", {}).get("const")
    for name, inner in schema.get("properties", {}).items():
        yield from _keys(f"{key}({kind}).{name}" if kind else f"{key}.{name}", inner, definitions)


def _job_keys(job_types):
    for task, job_type in job_types.items():
        schema = job_type.model_json_schema()
        yield from _keys(task, schema, schema["$defs"])
        for name in ("grid", "nerf", "neural_body") if task == "rendering" else (None,):
            yield f"{task} {name}: defaults {json.dumps(job_type.defaults_for({'model': {'name': name}}))}"


def facts():
    job_types = {name: find_task({"task": name}).job_type for name in TASKS}
    return sorted({*_functions(), *_flags(), *_extend(), *_job_keys(job_types | {"extend.Job": extend.Job})})


if __name__ == "__main__":
    print(*facts(), sep="\n")
