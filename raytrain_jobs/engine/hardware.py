"""What depends on the machine: the device, precision, threads and memory."""

import ctypes
import os
import platform
import resource
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from typing import Any

import torch

from raytrain_jobs.errors import InputError
from raytrain_jobs.version import __version__

AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD: while training, and where glibc settles by itself.
_MALLOC_OPTIONS = {-1: (2**31 - 1, 2**26), -2: (2**26, 2**17), -3: (2**25, 2**25)}


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_device(gpu: bool | str) -> torch.device:
    if gpu is True and not torch.cuda.is_available():
        raise InputError("run.gpu is true, but torch finds no GPU here; set run.gpu=auto.")
    return (
        torch.device("cuda", torch.cuda.current_device()) if gpu and torch.cuda.is_available() else torch.device("cpu")
    )


def native_precision(device: torch.device) -> str:
    """The fastest precision that the hardware runs without emulation."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_environment(device: torch.device, threads: int) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    described = {
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "threads": threads,
        "python": platform.python_version(),
        "raytrain-jobs": __version__,
    }
    for library in ("torch", "torchvision", "numpy", "pillow", "timm", "ray"):
        with suppress(metadata.PackageNotFoundError):
            described[library] = metadata.version(library)
    return described


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def deterministic_kernels(tell: Callable[[str], None]) -> Iterator[None]:
    """Passes on, once each, torch's warnings about operations that have no deterministic kernel."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_on = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    show, tell_once = warnings.showwarning, cache(tell)

    def show_or_tell(message: Warning | str, *place: Any, **options: Any) -> None:
        if "deterministic" in str(message):
            tell_once(f"train.exact cannot hold: {str(message).partition(', but')[0]}.")
        else:
            show(message, *place, **options)

    torch.use_deterministic_algorithms(True, warn_only=True)
    warnings.showwarning = show_or_tell
    filling: Any = torch.utils.deterministic
    was_filling, filling.fill_uninitialized_memory = filling.fill_uninitialized_memory, False  # 5% of a step
    try:
        yield
    finally:
        warnings.showwarning, filling.fill_uninitialized_memory = show, was_filling
        torch.use_deterministic_algorithms(was_on, warn_only=was_warn_only)


@contextmanager
def fast_gpu_kernels(exact: bool) -> Iterator[None]:
    """TF32 in matrix products and, unless the bits must repeat, the convolutions that cuDNN finds fastest."""
    precision, benchmark = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = not exact
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def kept_memory() -> Iterator[None]:
    """glibc hands each step's activations back to the system, and the next step pays for every page again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, (kept, _) in _MALLOC_OPTIONS.items():
        libc.mallopt(option, kept)
    try:
        yield
    finally:
        for option, (_, usual) in _MALLOC_OPTIONS.items():
            libc.mallopt(option, usual)
        libc.malloc_trim(0)
