"""How the kernels are compiled. numba keeps them on disk until their own file changes, whatever those they call do."""

from numba import njit

compiled = njit(cache=True, nogil=True, error_model="numpy")
inner = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""For what only kernels call."""
