"""Runs a kernel on as many threads as torch has. No two of its parts write to one place.

numba's threads are OpenMP's, as torch's are. A pool of our own would share its cores with those while they spin.
"""

from functools import partial
from typing import Any

import numba
import torch
from numba import prange

from raytrain_jobs.tasks.common.compiling import compiled
from raytrain_jobs.tasks.rendering.splats.cpu.compositing import blend, blend_backward
from raytrain_jobs.tasks.rendering.splats.cpu.projection import project, project_backward

_parallel = partial(compiled, parallel=True)


# One for each kernel, since numba caches no function that takes another.
@_parallel
def _project(parts: int, a: Any, b: Any, c: Any, d: Any) -> None:
    for part in prange(parts):
        project(numba.int64(part), parts, a, b, c, d)


@_parallel
def _project_backward(parts: int, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> None:
    for part in prange(parts):
        project_backward(numba.int64(part), parts, a, b, c, d, e, f, g)


@_parallel
def _blend(parts: int, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> None:
    for part in prange(parts):
        blend(numba.int64(part), parts, a, b, c, d, e, f)


@_parallel
def _blend_backward(parts: int, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> None:
    for part in prange(parts):
        blend_backward(numba.int64(part), parts, a, b, c, d, e, f, g)


_THREADED = {project: _project, project_backward: _project_backward, blend: _blend, blend_backward: _blend_backward}


def in_threads(kernel: Any, *arguments: Any) -> None:
    """Calls `kernel(part, parts, *arguments)` for each part."""
    if (threads := torch.get_num_threads()) == 1:
        kernel(0, 1, *arguments)
        return
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # numba sets OpenMP's number when it starts
    _THREADED[kernel](threads, *arguments)
