"""Tensors in a run folder: the best and last weights with the resolved job, and checkpoints with checksums."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from raytrain_jobs.config.loading import with_its_reading
from raytrain_jobs.errors import InputError
from raytrain_jobs.run_files import CHECKPOINTS, DAMAGED, VALIDATION, WEIGHTS
from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.storage.history import write_picture
from raytrain_jobs.storage.records import FORMAT, Scores, best_run, read_status, record_best, require_known_format

_DETAILS_FILE = f"{VALIDATION}/summary.json"
_TENSORS, _VALUES, _MANIFEST = "state.safetensors", "state.json", "manifest.json"
_NAME = re.compile(r"/step-(\d+)-([^/]+)$")


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    job: dict[str, Any]
    scores: Scores
    """The step of these weights, and their validation metrics if that step was validated."""
    is_intact: bool = True
    """False if the tensors that were read are not those that the run wrote."""


def weights_file(which: str) -> str:
    return f"{WEIGHTS}/{which}.safetensors"


def tensor_checksum(tensor: Tensor, start: int = 0) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data, start)


def weights_checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = tensor_checksum(tensors[name], checksum)
    return f"{checksum:08x}"


def write_weights(run: RunFolder, which: str, weights: Weights) -> None:
    metadata = {
        "raytrain_jobs_format": str(FORMAT),
        "job": json.dumps(weights.job),
        "scores": weights.scores.model_dump_json(),
        "crc32": weights_checksum(weights.tensors),
    }
    run.write(weights_file(which), safetensors.torch.save(weights.tensors, metadata))


def read_weights(run: RunFolder, which: str) -> Weights:
    name = weights_file(which)
    if not run.exists(name):
        when = "validation" if which == "best" else "checkpoint"
        raise InputError(f"{run.path(name)} does not exist; give a run folder that has reached its first {when}.")
    return parse_weights(run.read(name), run.path(name))


def parse_weights(content: bytes, source: str) -> Weights:
    try:
        # safetensors reads metadata from local paths only. The header is its length, then JSON.
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        require_known_format(int(metadata["raytrain_jobs_format"]), source)
        scores, tensors = Scores.model_validate(json.loads(metadata["scores"])), safetensors.torch.load(content)
        is_intact = "crc32" not in metadata or metadata["crc32"] == weights_checksum(tensors)
        return Weights(tensors, with_its_reading(dict(json.loads(metadata["job"]))), scores, is_intact)
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{source} is damaged or not from a run; restore it from a copy.") from error


def weights_source(location: str) -> tuple[RunFolder, str]:
    """The folder and the name of the file that `model.init_from` means."""
    source = RunFolder.at(location)
    folder, name = source.split() if source.is_file("") else (best_run(source), weights_file("best"))
    if not folder.is_file(name):
        raise InputError(f"model.init_from is {location}, which is neither a file nor a run with weights; correct it.")
    return folder, name


class _Details(BaseModel):
    step: int
    table: list[dict[str, Any]] | None = None
    confusion: list[list[int]] | None = None
    scores: list[dict[str, Any]] | None = None
    checksums: list[int] | None = None
    worst: dict[str, str] | None = None


def write_best(run: RunFolder, weights: Weights, details: dict[str, Any], worst: Mapping[str, Tensor]) -> None:
    """The details go first and come back last, so that wherever a kill falls they describe no other weights."""
    run.delete(_DETAILS_FILE)
    write_weights(run, "best", weights)
    record_best(run, weights.scores)
    files = {sample: write_picture(run, VALIDATION, sample, picture) for sample, picture in worst.items()}
    for name in set(run.list(VALIDATION)) - set(files.values()):
        run.delete(name)
    run.write_json(_DETAILS_FILE, {"step": weights.scores.step, **details, "worst": files})


def read_details(run: RunFolder, best: Scores | None) -> dict[str, Any]:
    """Empty unless they are whole, and of these weights."""
    with suppress(InputError):
        details = run.read_json(_DETAILS_FILE, _Details)
        if best and details.step == best.step:
            return details.model_dump(exclude_none=True)
    return {}


def best_scores(run: RunFolder, recorded: Scores | None) -> Scores | None:
    """Those that run.json has `recorded`, unless a kill has left newer weights."""
    if read_details(run, recorded):
        return recorded
    try:
        return read_weights(run, "best").scores
    except InputError:
        return recorded


def checked_best(run: RunFolder, tell: Callable[[str], None]) -> Weights | None:
    """The best weights. If they are lost, it restores them where `last` is the same, and says what happened."""
    name, recorded = weights_file("best"), read_status(run).best
    with suppress(InputError):
        best = read_weights(run, "best")
        if not best.is_intact:
            tell(f"{run.path(name)} has been edited or damaged since it was scored.")
        return best
    problem = f"{run.path(name)} is missing"
    if run.exists(name):
        run.move(name, aside := f"{DAMAGED}/best-{unique_stamp()}.safetensors")
        problem = f"{run.path(name)} was damaged, and is now {aside}"
    elif recorded is None:
        return None
    with suppress(InputError):
        if (last := read_weights(run, "last")).is_intact and last.scores == recorded:
            write_weights(run, "best", last)
            tell(f"{problem}. It has been restored from the last weights, which are the same.")
            return last
    lost = f" The weights of step {recorded.step} are lost, unless you put a copy back." if recorded else ""
    tell(f"{problem}.{lost} Until then, the best weights are picked from the validations that follow.")
    return None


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
    """The newest that verifies, and newer ones that do not. Ray's index can be stale, and knows only one start."""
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
        sums = manifest["sha256"]
        return all(hashlib.sha256(run.read(f"{name}/{file}")).hexdigest() == sums[file] for file in (_TENSORS, _VALUES))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def prune_checkpoints(run: RunFolder, keep: int) -> None:
    for name in list_checkpoints(run)[keep:]:
        run.delete(name)
