"""Checkpoints: `checkpoints/<start>/step-<step>-<stamp>/`, each with a manifest of checksums.

Ray's own index is never read: it can be stale or damaged, and knows nothing of other starts.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.storage.status import FORMAT, require_known_format

CHECKPOINTS = "checkpoints"
_TENSORS, _VALUES, _MANIFEST = "state.safetensors", "state.json", "manifest.json"
_NAME = re.compile(r"/step-(\d+)-([^/]+)$")


@dataclass(frozen=True)
class Snapshot:
    tensors: dict[str, Tensor]
    values: dict[str, Any]


def new_checkpoint_name(step: int) -> str:
    return f"step-{step:08d}-{unique_stamp()}"


def write_checkpoint(snapshot: Snapshot, directory: Path) -> None:
    """Writes the files into a local folder, from which a runtime stores them."""
    files = {_TENSORS: safetensors.torch.save(snapshot.tensors), _VALUES: json.dumps(snapshot.values).encode()}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    files[_MANIFEST] = json.dumps({"format": FORMAT, "sha256": checksums}, indent=2).encode()
    for name, content in files.items():
        (directory / name).write_bytes(content)


def read_checkpoint(run: RunFolder, name: str) -> Snapshot:
    return Snapshot(safetensors.torch.load(run.read(f"{name}/{_TENSORS}")), run.read_json(f"{name}/{_VALUES}"))


def list_checkpoints(run: RunFolder) -> list[str]:
    """Every checkpoint folder, whole or not, newest first."""
    names = (name for start in run.list(CHECKPOINTS) if not run.is_file(start) for name in run.list(start))
    found = [(int(match[1]), match[2], name) for name in names if (match := _NAME.search(name))]
    return [name for *_, name in sorted(found, reverse=True)]


def newest_checkpoint(run: RunFolder) -> tuple[str | None, list[str]]:
    """The newest checkpoint that verifies, and the newer ones that do not."""
    damaged: list[str] = []
    for name in list_checkpoints(run):
        if _verifies(run, name):
            return name, damaged
        damaged.append(name)
    return None, damaged


def _verifies(run: RunFolder, name: str) -> bool:
    try:
        manifest = json.loads(run.read(f"{name}/{_MANIFEST}"))
        require_known_format(manifest["format"], run.path(name))
        return all(
            hashlib.sha256(run.read(f"{name}/{file}")).hexdigest() == manifest["sha256"][file]
            for file in (_TENSORS, _VALUES)
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def prune_checkpoints(run: RunFolder, keep: int) -> None:
    for name in list_checkpoints(run)[keep:]:
        run.delete(name)
