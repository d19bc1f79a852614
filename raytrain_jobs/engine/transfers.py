"""Copies between the host and the device, with as little waiting as can be."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: item if key == "meta" else _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items  # as DataLoader does
    return value


def to_device(value: Any, device: torch.device) -> Any:
    """Tensors, and lists or dicts of them, except what is under `meta`. The host does not wait."""
    return _map_tensors(lambda tensor: tensor.to(device, non_blocking=True), value)


def to_cpu(value: Any) -> Any:
    """The same the other way, and it waits."""
    return _map_tensors(lambda tensor: tensor.detach().cpu(), value)


def constant(values: Any, like: Tensor) -> Tensor:
    """As `like.new_tensor(values)`, which would wait for all that a GPU has queued."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def _as_tensor(value: Tensor | float) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def to_host(rows: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    """Small tensors of any types, in one copy, and so with one wait. Plain numbers become tensors."""

    def is_packed(value: Tensor) -> bool:
        return not value.is_cpu and value.layout == torch.strided and value.numel() > 0

    rows = [{name: _as_tensor(value) for name, value in row.items()} for row in rows]
    packed = [value for row in rows for value in row.values() if is_packed(value)]
    parts = [value.new_empty(value.shape).copy_(value).view(-1).view(torch.uint8) for value in packed]
    arrived = iter(torch.cat(parts).cpu().split([len(part) for part in parts]) if parts else ())

    def unpacked(value: Tensor) -> Tensor:
        return next(arrived).clone().view(value.dtype).view(value.shape) if is_packed(value) else value.cpu()

    return [{name: unpacked(value) for name, value in row.items()} for row in rows]


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, since torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


def copied_ahead(batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """Pinned batches on a GPU. Each is copied on a stream of its own while the one before it is computed."""
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)

    def in_use(tensor: Tensor) -> Tensor:
        tensor.record_stream(computing)  # or its memory would go to a later copy while kernels still read it
        return tensor

    def handed_over(batch: T, copied: Any) -> T:
        computing.wait_event(copied)
        return _map_tensors(in_use, batch)

    ahead = None
    for batch in batches:
        with torch.cuda.stream(copying):
            started = to_device(batch, device), copying.record_event()
        if ahead:
            yield handed_over(*ahead)
        ahead = started
    if ahead:
        yield handed_over(*ahead)
