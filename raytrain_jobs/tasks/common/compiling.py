"""How the kernels are compiled. numba keeps them on disk until their own file changes, whatever those they call do."""

from collections.abc import Callable
from typing import Any

from numba import njit

inner = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For what only kernels call."""


def compiled(function: Callable[..., Any], parallel: bool = False) -> Any:
    options = {"nogil": True, "error_model": "numpy", "parallel": parallel}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # the install and the home folder are both read-only, as in many containers
        return njit(**options)(function)
