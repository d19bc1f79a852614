"""The place where the loop runs: all that it sees of a runtime, and the device, precision, memory and threads."""

import inspect
import platform
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_jobs.errors import InputError
from raytrain_jobs.events import Event
from raytrain_jobs.version import __version__

T = TypeVar("T")
AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NO_BUFFER_SYNC: dict[str, Any] = (  # torch 2.13 renamed it
    {"forward_sync_buffers": False}
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    else {"broadcast_buffers": False}
)


class Worker(ABC):
    """What a runtime gives the loop: a rank, a device, collectives, and a way to report."""

    rank: int = 0
    world_size: int = 1
    device: torch.device
    cpus: int
    manages_checkpoints: bool = True
    """False where Ray picks the checkpoints to keep by their scores, so each validation needs one."""
    activity: tuple[int, str | None] = (0, "starting")
    """A count of marks, and what the worker is doing; None while it waits for the others."""

    @abstractmethod
    def emit(self, event: Event) -> None: ...

    @abstractmethod
    def report(self, metrics: dict[str, float], checkpoint_name: str, files: Path | None) -> None:
        """Called by all workers together; rank 0 has the files. Returns once they are stored.

        Steps may go on meanwhile, on another thread, so it must not use torch.distributed.
        """

    @abstractmethod
    def should_stop(self) -> bool: ...

    def is_preempted(self) -> bool:
        """Called by all workers together: whether one of their machines has just been given notice."""
        return False

    def mark(self, doing: str | None) -> None:
        self.activity = (self.activity[0] + 1, doing)

    def wrap(self, module: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return module
        self.mark(None)
        # Finding unused parameters also keeps the buckets fixed, so a resumed run adds in the same order.
        return DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=True, **_NO_BUFFER_SYNC
        )

    def gather(self, value: T) -> list[T]:
        """Every worker's value, by rank."""
        if self.world_size == 1:
            return [value]
        self.mark(None)
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def from_rank_zero(self, value: T) -> T:
        if self.world_size == 1:
            return value
        self.mark(None)
        values = [value]
        dist.broadcast_object_list(values, src=0)
        return values[0]


def local_device(gpu: bool | str) -> torch.device:
    if gpu is True and not torch.cuda.is_available():
        raise InputError("run.gpu is true, but torch finds no GPU here; set run.gpu=auto.")
    on_gpu = gpu and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def native_precision(device: torch.device) -> str:
    """The fastest precision that the hardware runs without emulation."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    processor = Path("/proc/cpuinfo")  # older torch has no public way to ask
    return "bf16" if processor.exists() and "avx512_bf16" in processor.read_text() else "fp32"


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_gpu_bytes(device: torch.device) -> int:
    """0 where the driver does not say."""
    with suppress(RuntimeError):
        return torch.cuda.mem_get_info(device)[0]
    return 0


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
