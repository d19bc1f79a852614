"""The user's own modules, which a job names as `package.module:name`."""

import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raytrain_jobs.config.section import flatten
from raytrain_jobs.errors import InputError

CODE_KEYS = ("task", "model.factory", "loss.factory", "data.factory", "data.augment.factory")
"""Those that loading trained weights can import."""
_OF_TRAINING = ("optimizer.factory", "schedule.factory", "train.sample_weights", "tune.search", "tune.scheduler")


def references(values: Mapping[str, Any]) -> dict[str, str]:
    """By key, with those among a search's choices."""
    flat = flatten(values)
    found = {key: flat.get(key) for key in CODE_KEYS + _OF_TRAINING}
    for place, entry in _listed(flat.get("train.callbacks")):
        found[f"train.callbacks[{place}]"] = entry.get("factory") if isinstance(entry, dict) else entry
    for key, choices in flat.items():
        if match := re.fullmatch(r"tune\.space\.(.+)\.(choice|grid)", key):
            for place, choice in _listed(choices):
                inner = references({match[1]: choice}).items()
                found |= {f"tune.space.{match[1]}[{place}]{at.removeprefix(match[1])}": name for at, name in inner}
    return {key: name for key, name in found.items() if isinstance(name, str) and ":" in name}


def _listed(value: object) -> Iterator[tuple[int, Any]]:
    return enumerate(value if isinstance(value, list) else [])


def find_own_code(values: Mapping[str, Any], folders: list[Path]) -> list[str] | None:
    """What `run.code` becomes: the given folders, and those of `folders` that hold a module which the job names."""
    given = flatten(values).get("run.code") or []
    if not isinstance(given, list):
        return None
    tops = {str(name).partition(":")[0].partition(".")[0] for name in references(values).values()}
    holders = [at for at in folders for top in tops if (at / top).is_dir() or (at / f"{top}.py").exists()]
    return list(dict.fromkeys(os.path.abspath(str(folder)) for folder in [*holders, *given]))  # noqa: PTH100


def import_own(key: str, name: str, folders: list[str]) -> Any:
    # At the end, so that a stray file beside the job cannot stand in for a library.
    sys.path.extend(folder for folder in folders if folder not in sys.path)
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code
        problem = f"{key} is {name!r}, which cannot be imported ({type(error).__name__}: {error})"
        raise InputError(f"{problem}; {_fix_for_import(error)}.") from error
    if not callable(found):
        raise InputError(f"{key} is {name!r}, which is no function or class; name one.")
    return found


def _fix_for_import(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return "mend that line"
    running = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    if not running:
        return "write it as module:name, and put the module beside the job file or in a folder of run.code"
    place = f"{running[0].filename}, line {running[0].lineno}"
    if isinstance(error, ModuleNotFoundError):
        return f"install the package that has {error.name}, or add its folder to run.code. It is needed at {place}"
    return f"mend {place}"
