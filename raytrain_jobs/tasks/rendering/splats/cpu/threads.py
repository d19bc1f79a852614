"""Compiles kernels, and runs them on as many threads as torch has."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from numba import njit

compiled = njit(cache=True, nogil=True, error_model="numpy")
inner = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For what only kernels call. It is cached as a part of them."""


def in_threads(kernel: Callable[..., None], *arguments: Any) -> None:
    """Calls `kernel(part, parts, *arguments)` for each part. No two parts may write to one place."""
    parts = torch.get_num_threads()
    others = [_pool(os.getpid(), parts).submit(kernel, part, parts, *arguments) for part in range(1, parts)]
    kernel(0, parts, *arguments)
    for other in others:
        other.result()


@cache
def _pool(process: int, parts: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(parts - 1, "splats")
