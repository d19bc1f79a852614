"""What `submit` sends: this package, the job, and the user's own modules."""

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from raytrain_jobs.config.loading import has_credentials
from raytrain_jobs.config.own_code import references
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text import read_text
from raytrain_jobs.config.yaml import MOST_BYTES, parse_yaml
from raytrain_jobs.errors import InputError

_PACKAGE = Path(__file__).parent.parent
_SECRET_NAME = re.compile(
    r"(?i)secret|passw|credentials?$|(^|[_.])(token|(api|access|private|account)_?key(_id)?)$"
    r"|^env_vars\..*(_key|_pass|_pwd|_pat|connection_string)$"
)
_TRACKER_PLACES = {
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
    "wandb": ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE", "WANDB_BASE_URL"),
}


def tracker_variables(trackers: Sequence[str]) -> dict[str, str]:
    """Where this shell says that the job's trackers are."""
    variables = {
        name: os.environ[name] for one in trackers for name in _TRACKER_PLACES.get(one, ()) if name in os.environ
    }
    refuse_secrets(variables, "your environment")
    return variables


def code_files(values: Mapping[str, Any]) -> dict[str, Path]:
    """By their place in the job's working directory."""
    files = {
        path.relative_to(_PACKAGE.parent).as_posix(): path
        for path in sorted(_PACKAGE.rglob("*"))
        if path.suffix in (".py", ".html")
    }
    for name in references(values).values():
        _add_module(name.partition(":")[0], files)
    return files


def _add_module(name: str, files: dict[str, Path]) -> None:
    """With the packages above it, and what it imports. Installed libraries are left to the cluster."""
    parts = name.split(".")
    if not (root := _own_folder_of(parts[0])):
        return
    for depth in range(1, len(parts) + 1):
        base = root.joinpath(*parts[:depth])
        for path in (base / "__init__.py", base.with_suffix(".py")):
            place = path.relative_to(root)
            if path.is_file() and files.setdefault(place.as_posix(), path) is path:
                for imported in _imports(path, ".".join(place.parts[:-1])):
                    _add_module(imported, files)


def _own_folder_of(top: str) -> Path | None:
    if top in sys.stdlib_module_names or top == _PACKAGE.name:
        return None
    folders = [Path(entry).absolute() for entry in sys.path]
    holders = [
        folder for folder in folders if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()
    ]
    holders += [folder for folder in folders if (folder / top).is_dir()]
    is_installed = holders and (
        holders[0].name in ("site-packages", "dist-packages")
        or holders[0].is_relative_to(sysconfig.get_path("purelib"))
    )
    return holders[0] if holders and not is_installed else None


def _imports(path: Path, package: str) -> Iterator[str]:
    try:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
    except (SyntaxError, ImportError) as error:
        raise InputError(f"Cannot follow the imports of {path} ({error}); correct it.") from error


def read_additions(path: Path) -> dict[str, Any]:
    values = parse_yaml(read_text(path, MOST_BYTES), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a Ray runtime environment; it needs keys such as `pip:` or `env_vars:`.")
    if "working_dir" in values:
        raise InputError(f"{path} sets working_dir, which holds the job; list your folders under py_modules.")
    variables = values.get("env_vars") or {}
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise InputError(f"env_vars in {path} must give text for each name; put numbers in quotes.")
    refuse_secrets(values, str(path))
    return values


def refuse_secrets(values: Mapping[str, Any], source: str) -> None:
    for key, value in flatten(values).items():
        is_named = (
            isinstance(value, str) and _SECRET_NAME.search(key) and not key.endswith("GOOGLE_APPLICATION_CREDENTIALS")
        )
        if is_named or has_credentials(str(value).replace("ssh://git@", "ssh://")):
            raise InputError(
                f"{key} in {source} looks like a secret, and Ray shows what it is sent in its logs and dashboard; "
                "give it to the cluster's nodes, as a role or in their own environment."
            )
