"""Keeps decoded samples within a budget."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Remembered(Generic[T]):
    """The first to come stay: with samples in shuffled order, replacing them would gain nothing."""

    def __init__(self, load: Callable[[int], T], budget_bytes: int) -> None:
        self._load, self._free_bytes = load, budget_bytes
        self._kept: dict[int, T] = {}

    def __call__(self, index: int) -> T:
        if index in self._kept:
            return self._kept[index]
        value = self._load(index)
        if (size := _bytes_of(value)) < self._free_bytes:
            self._kept[index] = value
            self._free_bytes -= size
        return value


def _bytes_of(value: Any) -> int:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_of, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 0)
