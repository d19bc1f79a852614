"""The user's own modules, which a job names as `package.module:name`."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from raytrain_jobs.config.section import flatten
from raytrain_jobs.errors import InputError

CODE_KEYS = ("task", "model.factory", "loss.factory", "data.factory", "data.augment.factory")


def references(values: Mapping[str, Any]) -> dict[str, str]:
    """By key, with those among a search's choices."""
    flat = flatten(values)
    found = {key: flat.get(key) for key in CODE_KEYS}
    for key, kind in product(CODE_KEYS, ("choice", "grid")):
        choices = flat.get(f"tune.space.{key}.{kind}")
        for place, name in enumerate(choices if isinstance(choices, list) else []):
            found[f"tune.space.{key}[{place}]"] = name
    return {key: name for key, name in found.items() if isinstance(name, str) and ":" in name}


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
        raise InputError(
            f"{key} is {name!r}, which cannot be imported ({type(error).__name__}: {error}); write it as "
            "module:name, and put the module beside the job file or in a folder of run.code."
        ) from error
    if not callable(found):
        raise InputError(f"{key} is {name!r}, which is no function or class; name one.")
    return found
