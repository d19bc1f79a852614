"""Memory that the CPU workers of one machine share. Gloo sends even their gradients through TCP."""

import mmap
import os
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from raytrain_jobs.engine.worker import Worker

_MOST_WORKERS = 8  # each reads every other's gradient, so beyond this a ring moves less


def shared_rows(worker: Worker, count: int, length: int, like: Tensor) -> Tensor | None:
    """Called by all workers together: the same zeros, [count, length], on each, or else None on each.

    The file behind them has no name, so it is not bound by the size of /dev/shm, and a kill leaves nothing behind.
    """
    if not (like.is_cpu and like.is_floating_point() and 1 < worker.world_size <= _MOST_WORKERS):
        return None
    size, memory = count * length * like.element_size(), None
    with ExitStack() as stack:
        offer = worker.from_rank_zero(_create(size, stack) if worker.rank == 0 else None)
        with suppress(OSError):
            if offer and offer[1] in str(offer[0].readlink()):  # on another machine, that path is another file
                with offer[0].open("r+b") as file:
                    memory = mmap.mmap(file.fileno(), size)
        if not all(worker.gather(memory is not None)):
            return None
    return torch.frombuffer(memory, dtype=like.dtype).view(count, length)


def _create(size: int, stack: ExitStack) -> tuple[Path, str] | None:
    with suppress(OSError, AttributeError):  # only Linux has the call
        descriptor = os.memfd_create(label := uuid.uuid4().hex)
        stack.callback(os.close, descriptor)
        os.ftruncate(descriptor, size)
        return Path(f"/proc/{os.getpid()}/fd/{descriptor}"), label
    return None


def add_rows(rows: Tensor, out: Tensor) -> Tensor:
    """In their order, so that every worker gets the same bits."""
    torch.add(rows[0], rows[1], out=out)
    for row in rows[2:]:
        out += row
    return out
