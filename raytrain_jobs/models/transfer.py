"""Fine-tuning (`model.init_from`): first weights from one of our runs, or from someone else's state dict."""

import io
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import flatten
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.models import dinov2
from raytrain_jobs.models.backbones import PlainViT
from raytrain_jobs.storage.weights import parse_weights, weights_source

# Where the three original trainers, Lightning and timm keep the weights in a checkpoint.
_WRAPPERS = ("model_state", "model_state_dict", "net", "state_dict", "model")
# Scores in checkpoints are often NumPy scalars.
_PLAIN_NUMPY: list[Any] = [np.dtype, *(type(np.dtype(code)) for code in "?ilfd")]

_PLAIN_NUMPY += [(np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
_load_pickled = partial(torch.load, map_location="cpu", weights_only=True)
_UNREADABLE = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, safetensors.SafetensorError)
_LEAST_SHARE = 0.1
_LEAST_RENAMED_TENSORS = 4
_MOST_PREFIX_PARTS = 3


def start_from(job: Job, model: nn.Module, transferable: Callable[..., dict[str, Tensor]]) -> str:
    """Loads what fits, and returns an account of it. `transferable` is the task's method of that name."""
    location = str(job.model.init_from)
    given, source_job = _read(location)
    given = _placed_in_vit(given, model)
    now = flatten(job.model_dump())
    changed = {key for key, value in flatten(source_job).items() if now.get(key) != value}
    renamed = _renamed(given, model.state_dict())
    offered = transferable(model, {name: given[source] for name, source in renamed.items()}, changed)
    own = model.state_dict()
    fitting = {name: tensor for name, tensor in offered.items() if name in own and tensor.shape == own[name].shape}
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    share = sum(sizes.get(name, 0) for name in fitting) / sum(sizes.values())
    if share < _LEAST_SHARE:
        raise InputError(
            f"model.init_from is {location}, which fits only {share:.0%} of this model: "
            f"it has {name_some(list(given), 3)}, and the model {name_some(list(sizes), 3)}. "
            "Set the model's keys to those it was trained with."
        )
    model.load_state_dict(own | fitting)
    new = [name for name in sizes if name not in fitting]
    skipped = sorted(given.keys() - {renamed[name] for name in fitting})
    return (
        f"model.init_from: loaded {len(fitting)} tensors, {share:.0%} of the parameters. "
        f"Started anew: {name_some(new, 8) or 'none'}. Skipped in the file: {name_some(skipped, 8) or 'none'}."
    )


def _read(location: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the job that trained them if it is known."""
    folder, name = weights_source(location)
    content = folder.read(name)
    is_safetensors = content[8:9] == b"{"
    if is_safetensors and b'"raytrain_jobs_format"' in content[: 8 + int.from_bytes(content[:8], "little")]:
        weights = parse_weights(content, location)
        return weights.tensors, weights.job
    try:
        with torch.serialization.safe_globals(_PLAIN_NUMPY):
            state = safetensors.torch.load(content) if is_safetensors else _load_pickled(io.BytesIO(content))
    except _UNREADABLE as error:
        raise InputError(
            f"model.init_from is {location}, which is damaged or holds more than tensors and plain values; "
            "save the weights alone, with torch.save(model.state_dict(), ...)."
        ) from error
    while isinstance(state, Mapping) and (inner := [key for key in _WRAPPERS if isinstance(state.get(key), Mapping)]):
        state = state[inner[0]]
    entries = state.items() if isinstance(state, Mapping) else ()
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): v for k, v in entries if isinstance(v, Tensor)}, {}


def _placed_in_vit(given: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A bare ViT's tensors, under the model's names. Its class token and positions have too short a name to find."""
    places = [name for name, part in model.named_modules() if isinstance(part, PlainViT)]
    if not places or "patch_embed.proj.weight" not in (bare := dinov2.with_timm_names(given)):
        return given
    return {f"{places[0]}.features.model.{name}": tensor for name, tensor in bare.items()}


def _renamed(given: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, str]:
    """The model's names, to the file's. A part that only sits under another prefix, as a backbone does, is found."""
    found = {name: name for name in given if name in own}
    while True:
        used, endings = set(found.values()), defaultdict(list)
        for name in given.keys() - used:
            for prefix, ending in _cuts(name):
                endings[ending, given[name].shape].append((prefix, name))
        moves: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for name in own.keys() - found.keys():
            for prefix, ending in _cuts(name):
                for source_prefix, source in endings[ending, own[name].shape]:
                    moves[source_prefix, prefix][name] = source
        # Longer prefixes could swap two like blocks, so the move that explains the most goes first.
        best = max((moves[key] for key in sorted(moves)), key=len, default={})
        if len(best) < _LEAST_RENAMED_TENSORS:
            return found
        found |= best


def _cuts(name: str) -> list[tuple[str, str]]:
    """Ways to cut a name into a prefix and an ending that keeps every layer number."""
    parts = re.sub(r"_(\d+)\.", r".\1.", name).split(".")  # timm writes features.0 as features_0
    most = min(_MOST_PREFIX_PARTS, len(parts) - 2)
    plain = next((count for count, part in enumerate(parts[:most]) if re.search(r"\d", part)), most)
    return [(".".join(parts[:count]), ".".join(parts[count:])) for count in range(max(0, plain) + 1)]
