"""The code that goes to a cluster with a job: this package, and the user's own modules."""

import ast
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from raytrain_jobs.config.own_code import references
from raytrain_jobs.errors import explained
from raytrain_jobs.storage.scratch import scratch_folder

_PACKAGE = Path(__file__).parent.parent


@contextmanager
def working_directory(files: Mapping[str, Path]) -> Iterator[Path]:
    with scratch_folder() as staging:
        for name, source in files.items():
            Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, Path(staging, name))
        yield staging


def libraries_imported(files: Mapping[str, Path]) -> set[str]:
    """The installed modules without which the user's files cannot be imported: none inside a `try` or a function."""
    own, found = {Path(name).parts[0].removesuffix(".py") for name in files}, set[str]()
    for path in (path for path in files.values() if not path.is_relative_to(_PACKAGE)):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Import):
                found |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found.add(node.module.partition(".")[0])
    return found - own - sys.stdlib_module_names


def code_files(values: Mapping[str, Any]) -> dict[str, Path]:
    """By their place in the job's working directory."""
    own = (path for path in sorted(_PACKAGE.rglob("*")) if path.suffix in (".py", ".html"))
    files = {path.relative_to(_PACKAGE.parent).as_posix(): path for path in own}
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
    holders = [at for at in folders if (at / f"{top}.py").is_file() or (at / top / "__init__.py").is_file()]
    holder = next(iter(holders + [folder for folder in folders if (folder / top).is_dir()]), None)
    if holder is None or holder.name in ("site-packages", "dist-packages"):
        return None
    return None if holder.is_relative_to(sysconfig.get_path("purelib")) else holder


def _imports(path: Path, package: str) -> Iterator[str]:
    with explained((SyntaxError, ImportError), f"Cannot follow the imports of {path}", "correct it"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)
