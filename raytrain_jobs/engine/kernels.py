"""Which kernels torch may take: TF32 or full float32, the fastest or the deterministic."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch


@contextmanager
def tf32(device: torch.device, allowed: bool) -> Iterator[None]:
    """Whether a GPU may round the inputs of matrix products and convolutions to 10 bits. cuDNN's default is yes."""
    if device.type != "cuda":
        yield
        return
    # torch has an older and a newer set of switches, and refuses to read the older where they disagree.
    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    precisions, products, convolutions = [operation.fp32_precision for operation in operations], "highest", True
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        backends.cudnn.allow_tf32 = convolutions
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """For geometry inside a training step, where autocast or TF32 would move a ray by pixels."""
    with torch.autocast(device.type, enabled=False), tf32(device, allowed=False):
        yield


@contextmanager
def training_kernels(device: torch.device, exact: bool) -> Iterator[None]:
    """TF32 and, unless the bits must repeat, the convolutions that cuDNN finds fastest."""
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, not exact
    try:
        with tf32(device, allowed=True):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def determinism(warn_only: bool) -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_warn_only)


def lacks_determinism(problem: Exception | str) -> bool:
    """Whether this warning or error of torch's is about an operation that has no deterministic kernel."""
    return "deterministic" in str(problem)


@contextmanager
def deterministic_kernels(tell: Callable[[str], None]) -> Iterator[None]:
    """Passes on, once each, torch's warnings about operations that have no deterministic kernel."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    show, tell_once = warnings.showwarning, cache(tell)

    def show_or_tell(message: Warning | str, *place: Any, **options: Any) -> None:
        if lacks_determinism(message):
            tell_once(f"train.exact cannot hold: {str(message).partition(', but')[0]}.")
        else:
            show(message, *place, **options)

    warnings.showwarning = show_or_tell
    filling: Any = torch.utils.deterministic
    was_filling, filling.fill_uninitialized_memory = filling.fill_uninitialized_memory, False  # 5% of a step
    try:
        with determinism(warn_only=True):
            yield
    finally:
        warnings.showwarning, filling.fill_uninitialized_memory = show, was_filling
