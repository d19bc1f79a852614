"""Weights files. Their metadata holds the resolved job, so prediction needs nothing else."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.status import FORMAT, Scores, require_known_format


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    job: dict[str, Any]
    scores: Scores
    """The step of these weights, and their validation metrics if that step was validated."""


def weights_file(which: str) -> str:
    return f"weights/{which}.safetensors"


def write_weights(run: RunFolder, which: str, weights: Weights) -> None:
    metadata = {
        "raytrain_jobs_format": str(FORMAT),
        "job": json.dumps(weights.job),
        "scores": weights.scores.model_dump_json(),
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
        scores = Scores.model_validate(json.loads(metadata["scores"]))
        return Weights(safetensors.torch.load(content), json.loads(metadata["job"]), scores)
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{source} is damaged or not from a run; restore it from a copy.") from error
