"""Keeps decoded samples within a budget, once for all the processes of a node."""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from raytrain_jobs.data.shared_store import Address, SharedStore

T = TypeVar("T")


class SampleCache(Generic[T]):
    """The first to come stay: with samples in shuffled order, replacing them would gain nothing.

    Forked processes share it as it is, and other workers after `join`. What it returns must not be changed in place.
    """

    def __init__(self, load: Callable[[int], T], budget_mb: int) -> None:
        self._load = load
        self._store = self._own = SharedStore.create(budget_mb * 2**20)
        """Its own stays open after `join`, since other workers may still come for it."""
        self._seen: dict[int, T] = {}
        """Their arrays lie in the store."""

    @property
    def address(self) -> Address:
        return self._own.address

    @property
    def has_overflowed(self) -> bool:
        return self._store.has_overflowed

    def join(self, addresses: Iterable[Address]) -> None:
        """Takes the memory of the first of these caches that is on this node."""
        self._store = next(filter(None, map(SharedStore.open, addresses)), self._store)

    def __contains__(self, index: int) -> bool:
        return repr(index).encode() in self._store

    def __call__(self, index: int) -> T:
        if index in self._seen:
            return self._seen[index]
        with self._store.claim(key := repr(index).encode()) as parts:
            if parts is None:
                value = self._load(index)
                if (parts := self._add(key, value)) is None:
                    return value
        self._seen[index] = pickle.loads(parts[0], buffers=parts[1:])
        return self._seen[index]

    def _add(self, key: bytes, value: T) -> list[memoryview] | None:
        buffers: list[pickle.PickleBuffer] = []
        try:
            _Pickler(pickled := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError):  # such as an open file, which is loaded each time
            return None
        return self._store.add(key, [pickled.getbuffer(), *(buffer.raw() for buffer in buffers)])


class _Pickler(pickle.Pickler):
    """Sets a tensor's memory apart, as NumPy does an array's, so that unpickling copies nothing."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or not (value.is_cpu and value.numel()):
            return NotImplemented
        # The strides stay, since they pick the kernels of an augmentation.
        dense = value.detach() if value.untyped_storage().nbytes() == value.nbytes else value.detach().clone()
        memory = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return _tensor_in, (pickle.PickleBuffer(memory.data), dense.dtype, dense.shape, dense.stride())


def _tensor_in(memory: memoryview, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
