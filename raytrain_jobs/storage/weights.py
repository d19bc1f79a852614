"""Weights files. Their metadata holds the resolved job, so prediction needs nothing else."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.search import best_run
from raytrain_jobs.storage.status import FORMAT, Scores, require_known_format


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    job: dict[str, Any]
    scores: Scores
    """The step of these weights, and their validation metrics if that step was validated."""
    is_intact: bool = True
    """False if the tensors that were read are not those that the run wrote."""


def weights_file(which: str) -> str:
    return f"weights/{which}.safetensors"


def tensor_checksum(tensor: Tensor, start: int = 0) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data, start)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = tensor_checksum(tensors[name], checksum)
    return f"{checksum:08x}"


def write_weights(run: RunFolder, which: str, weights: Weights) -> None:
    metadata = {
        "raytrain_jobs_format": str(FORMAT),
        "job": json.dumps(weights.job),
        "scores": weights.scores.model_dump_json(),
        "crc32": _checksum(weights.tensors),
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
        is_intact = "crc32" not in metadata or metadata["crc32"] == _checksum(tensors)
        return Weights(tensors, dict(json.loads(metadata["job"])), scores, is_intact)
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{source} is damaged or not from a run; restore it from a copy.") from error


def weights_source(location: str) -> tuple[RunFolder, str]:
    """The folder and the name of the file that `model.init_from` means."""
    source = RunFolder.at(location)
    folder, name = source.split() if source.is_file("") else (best_run(source), weights_file("best"))
    if not folder.is_file(name):
        raise InputError(f"model.init_from is {location}, which is neither a file nor a run with weights; correct it.")
    return folder, name
