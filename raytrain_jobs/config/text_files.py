"""Reads text, JSON and YAML as editors on any system save them, within limits that no real file comes near."""

import io
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit
from ruamel.yaml import YAML, events
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter

from raytrain_jobs.errors import InputError

MOST_LABEL_BYTES = 2**31
MOST_BYTES = 2**20
MOST_DEPTH = 32
MOST_VALUES = 100_000
# A web page gives no-break spaces where YAML needs real ones.
_PASTED_SPACES = re.compile(r"^[ \u00a0]+|(?<=[:,])\u00a0", re.MULTILINE)
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # the last fits any bytes, so that none are guessed at
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of every empty file


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ConnectionError:  # the store is down, and the file may be fine
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror or error}); check the path.") from error


def read_bytes(path: Path, most_bytes: int = MOST_LABEL_BYTES) -> bytes:
    with reading_file(path):
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(
                f"{path} has {size:,} bytes, and such a file may have {most_bytes:,}; split or shorten it."
            )
        return path.read_bytes()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except RecursionError:
        raise InputError(f"{path} is nested hundreds of levels deep; export it again.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct it.") from error


def read_text(path: Path, most_bytes: int = MOST_LABEL_BYTES) -> str:
    """The file's text with plain newlines. charset-normalizer would misread some short UTF-8 files."""
    text = UnicodeDammit(read_bytes(path, most_bytes), user_encodings=_ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as UTF-8.")
    is_empty = text in ("ÿþ", "þÿ")  # all that an empty UTF-16 file holds is its byte-order mark
    return "" if is_empty else text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


class _DatesAsText(SafeConstructor):
    """A run may be called 2026-01-31."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str, source: str) -> Any:
    text = _PASTED_SPACES.sub(lambda match: " " * len(match[0]), text)
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _DatesAsText
    try:
        _check_limits(text, source)
        return reader.load(text)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = "indent with spaces, not tabs" if "\\t" in problem else "correct it, or put text in quotes"
        where = f", line {mark.line + 1}," if mark else ""
        raise InputError(f"{source}{where} is not valid YAML ({problem}); {fix}.") from error


def _check_limits(text: str, source: str) -> None:
    """Counts the values that aliases stand for, without building them."""
    count, sizes = 0, dict[str | None, int]()
    open_collections: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            sizes[event.anchor] = MOST_VALUES  # an alias inside it would never end
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if len(open_collections) > MOST_DEPTH:
            raise InputError(f"{source} is nested more than {MOST_DEPTH} deep; flatten it.")
        if count > MOST_VALUES:
            problem = f"{source} has more than {MOST_VALUES:,} values, with its aliases written out"
            raise InputError(f"{problem}; shorten it.")


class _ExactText(RoundTripRepresenter):
    """Unquoted, Unicode's line breaks and no-break space come back as spaces, and `[?a]` as a mapping."""

    def represent_text(self, text: str) -> Any:
        style = '"' if re.search("^[?:]|[\x85\xa0\u2028\u2029]", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_ExactText.add_representer(str, _ExactText.represent_text)


def dump_yaml(values: Mapping[str, Any]) -> str:
    writer, text = YAML(), io.StringIO()
    writer.default_flow_style = None
    writer.width, writer.Representer = 110, _ExactText
    writer.dump(dict(values), text)
    return text.getvalue().replace("\xa0", "\\xa0")  # which `parse_yaml` would take for a pasted space


def dump_commented_yaml(values: Mapping[str, Any], comments: Mapping[str, str]) -> str:
    """A key a line, with `comments` by dotted key."""

    def commented(value: Any, prefix: str) -> Any:
        if isinstance(value, list):
            (items := CommentedSeq(value)).fa.set_flow_style()
            return items
        if not isinstance(value, dict):
            return value
        section = CommentedMap((key, commented(item, f"{prefix}{key}.")) for key, item in value.items())
        section.fa.set_block_style()
        for key in (key for key in value if f"{prefix}{key}" in comments):
            section.yaml_add_eol_comment(comments[f"{prefix}{key}"], key, column=32)
        return section

    return dump_yaml(commented(dict(values), ""))
