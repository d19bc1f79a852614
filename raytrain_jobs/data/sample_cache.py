"""Keeps decoded samples within a budget."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Generic, TypeVar

from torch.utils.data import get_worker_info

T = TypeVar("T")


class SampleCache(Generic[T]):
    """The first to come stay: with samples in shuffled order, replacing them would gain nothing."""

    def __init__(self, load: Callable[[int], T], budget_mb: int) -> None:
        self._load, self._budget_bytes, self._used_bytes = load, budget_mb * 2**20, 0
        self._kept: dict[int, T] = {}

    def __call__(self, index: int) -> T:
        if index in self._kept:
            return self._kept[index]
        value = self._load(index)
        copies = loader.num_workers if (loader := get_worker_info()) else 1  # each loader process has its own
        if self._used_bytes + (size := _bytes_of(value)) < self._budget_bytes // copies:
            self._kept[index] = value
            self._used_bytes += size
        return value


def _bytes_of(value: object) -> int:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_of, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 0)
