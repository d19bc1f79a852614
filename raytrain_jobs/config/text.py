"""Reads text files as editors on any system save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from raytrain_jobs.errors import InputError

MOST_LABEL_BYTES = 2**31


def read_bytes(path: Path, most_bytes: int = MOST_LABEL_BYTES) -> bytes:
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(
                f"{path} has {size:,} bytes, and such a file may have {most_bytes:,}; split or shorten it."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror or error}); check the path.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except RecursionError:
        raise InputError(f"{path} is nested hundreds of levels deep; export it again.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct it.") from error


def read_text(path: Path, most_bytes: int = MOST_LABEL_BYTES) -> str:
    """The file's text with plain newlines, whatever its encoding and byte-order mark."""
    raw = read_bytes(path, most_bytes)
    try:
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
