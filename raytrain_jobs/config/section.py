"""The base of every section of a job file, and the value types that sections share."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

_BOOLEAN_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?([smh])")


def key_error(key: str, problem: str, is_unused: bool = False) -> PydanticCustomError:
    """An error about `key` of the section being checked; `problem` follows the key's full name."""
    return PydanticCustomError("key", "{problem}", {"key": key, "problem": problem, "is_unused": is_unused})


def alternatives(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows, with unions and `Annotated` opened."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif origin is None or origin in (list, dict, Literal):
        yield origin or annotation
    else:
        for member in get_args(annotation):
            yield from alternatives(member)


def _as_meant(value: object, allowed: set[object]) -> object:
    """Reads the spellings that YAML leaves as text, where the key's type leaves no doubt."""
    if isinstance(value, float) and value.is_integer() and int in allowed and float not in allowed:
        return int(value)
    if not isinstance(value, str):
        return value
    if type(None) in allowed and value.lower() == "none":
        return None
    if bool in allowed and value.lower() in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[value.lower()]
    if float in allowed:  # PyYAML reads 1e-4 as text
        with contextlib.suppress(ValueError):
            return float(value)
    return value


class Section(BaseModel):
    """A part of a job file: strictly typed, and closed to unknown keys. A field's docstring is its help text."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _read_spellings(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        read = dict(values)
        for key in values.keys() & cls.model_fields.keys():
            allowed = set(alternatives(cls.model_fields[key].annotation))
            read[key] = _as_meant(values[key], allowed)
            if read[key] is None and all(is_section(kind) for kind in allowed):
                read[key] = {}  # a heading with nothing under it
        return read

    def refuse_unused(self, *keys: str, because: str, section: str = "") -> None:
        """Refuses settings that would have no effect."""
        for key in keys:
            value = getattr(self, key)
            if value != type(self).model_fields[key].get_default(call_default_factory=True):
                shown = value.model_dump(exclude_defaults=True) if isinstance(value, Section) else value
                raise key_error(section + key, f"is {shown!r}, but has no effect {because}; remove it", is_unused=True)


def is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def seconds(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    if match is None or float(match[1]) == 0:
        raise ValueError("a time such as 30s, 10m or 2h")
    return float(match[1]) * _SECONDS_IN[match[2]]


def _check_duration(duration: str) -> str:
    seconds(duration)
    return duration


def check_range(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError("a pair [lowest, highest]")
    return bounds


def _check_code_name(name: str) -> str:
    if ":" not in name:
        raise ValueError("a class of your own, as module:Class")
    return name


def _number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


Auto = Literal["auto"]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_number_as_text)]
CodeName = Annotated[str, AfterValidator(_check_code_name)]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Duration = Annotated[str, AfterValidator(_check_duration)]
Range = Annotated[list[Positive], AfterValidator(check_range)]
CountRange = Annotated[list[Count], AfterValidator(check_range)]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
