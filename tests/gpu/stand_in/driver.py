"""Answers what torch would ask the CUDA driver."""

import atexit
import ctypes
import os
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

from tests.gpu.stand_in.device import CUDA, TOTAL_BYTES, Event, Stream, gpu
from tests.gpu.stand_in.tensors import GpuMode

_TRIED_WITH = ("2.14.",)
_HAS_PRIMARY_CONTEXT = 4
"""Its slot in the virtual table of at::CUDAHooksInterface."""


def why_unavailable():
    if sys.platform != "linux" or not torch.version.cuda:
        return "the stand-in GPU needs torch's CUDA wheel for Linux"
    if torch.cuda.is_available():
        return "there is a real GPU: run `make test-gpu`"
    if not torch.__version__.startswith(_TRIED_WITH):
        return f"the stand-in GPU patches internals of torch, and has not been tried with {torch.__version__}"
    return None


@cache
def _claim_a_cuda_context():
    """Before a backward pass, C++ asks the driver for one. Returns what must stay alive."""
    library = ctypes.CDLL(Path(torch.__path__[0], "lib/libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv  # at::detail::getCUDAHooks()
    table_pointer = ctypes.POINTER(ctypes.c_void_p)
    get_hooks.restype = ctypes.POINTER(table_pointer)
    hooks, say_yes = get_hooks(), ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    # The object points past the table's first two entries, which hold its type.
    original, header = ctypes.addressof(hooks[0].contents), 2
    table = (ctypes.c_void_p * (header + 128))(*hooks[0][-header:128])
    table[header + _HAS_PRIMARY_CONTEXT] = ctypes.cast(say_yes, ctypes.c_void_p)
    hooks[0] = ctypes.cast(ctypes.addressof(table) + header * ctypes.sizeof(ctypes.c_void_p), table_pointer)
    atexit.register(hooks.__setitem__, 0, ctypes.cast(original, table_pointer))
    return table, say_yes


def _always(answer):
    return lambda *args, **kwargs: answer


def _pinned(tensor, device=None):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    copy.was_pinned = True
    return copy


_ANSWERS = {
    torch.cuda: {
        "is_available": _always(True),
        "_lazy_init": _always(None),
        "device_count": _always(1),
        "current_device": _always(0),
        "set_device": _always(None),
        "get_device_name": _always("stand-in"),
        "get_device_capability": _always((9, 0)),
        "is_bf16_supported": _always(True),
        "is_current_stream_capturing": _always(False),
        "manual_seed": _always(None),
        "get_rng_state": _always(torch.zeros(1)),
        "set_rng_state": _always(None),
        "synchronize": lambda device=None: gpu.wait(),
        "Stream": Stream,
        "Event": Event,
        "stream": gpu.on_stream,
        "current_stream": lambda device=None: gpu.stream,
        "empty_cache": _always(None),
        "mem_get_info": lambda device=None: (gpu.limit_bytes - gpu.used_bytes, TOTAL_BYTES),
        "max_memory_allocated": lambda device=None: gpu.peak_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak_bytes", gpu.used_bytes),
        "set_per_process_memory_fraction": lambda share, device=None: setattr(gpu, "limit_bytes", share * TOTAL_BYTES),
    },
    torch.accelerator: {
        "is_available": _always(True),
        "current_accelerator": _always(CUDA),
        "current_device_index": _always(0),
        "set_device_index": _always(None),
        "current_stream": lambda device=None: gpu.stream,
    },
    torch.Tensor: {"pin_memory": _pinned},
}


@contextmanager
def stand_in():
    _claim_a_cuda_context()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then copies from the CPU, as on CUDA
    torch.__future__.set_swap_module_params_on_conversion(True)  # a parameter cannot change its class in place
    torch.backends.cudnn.enabled = False
    gpu.process, gpu.limit_bytes = os.getpid(), TOTAL_BYTES
    gpu.reset_counts()
    with ExitStack() as stack:
        for owner, answers in _ANSWERS.items():
            stack.enter_context(patch.multiple(owner, **answers))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(GpuMode())
        yield gpu
