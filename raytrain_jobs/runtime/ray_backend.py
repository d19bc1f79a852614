"""What runs inside Ray's controller: the set-up of torch's process group, and news of the workers for the driver."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.actor import ActorHandle
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from raytrain_jobs.runtime.process import on_main_thread
from raytrain_jobs.runtime.ray_mailbox import Workers, post
from raytrain_jobs.storage.folder import unique_stamp
from raytrain_jobs.storage.scratch import scratch_folder


@dataclass
class _Config(TorchConfig):
    mailbox: ActorHandle | None = None
    rendezvous_folder: str | None = None

    def tell(self, news: Workers) -> None:
        if self.mailbox is not None:
            post(self.mailbox, news)

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    """Ray's backend for torch, which also tells the driver when workers come and go."""

    share_cuda_visible_devices = True

    def __init__(self) -> None:
        self._rays = TorchConfig().backend_cls()

    def on_start(self, worker_group: Any, backend_config: _Config) -> None:
        backend_config.tell(Workers.STARTED)
        worker_group.execute(_die_at_sigterm)
        if backend_config.rendezvous_folder is None:
            self._rays.on_start(worker_group, backend_config)
        else:
            file = Path(backend_config.rendezvous_folder, unique_stamp())
            worker_group.execute(_rendezvous_by_file, file, backend_config.backend, backend_config.timeout_s)

    def on_training_start(self, worker_group: Any, backend_config: _Config) -> None:
        self._rays.on_training_start(worker_group, backend_config)

    def on_shutdown(self, worker_group: Any, backend_config: _Config) -> None:
        backend_config.tell(Workers.SHUT_DOWN)
        self._rays.on_shutdown(worker_group, backend_config)


def _die_at_sigterm() -> None:
    """Ray's handler waits for the worker's calls to end, and during a save one of those waits for the worker."""
    if on_main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _rendezvous_by_file(file: Path, backend: str, timeout_seconds: int) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    places = {"RANK": rank, "WORLD_SIZE": size, "NODE_RANK": context.get_node_rank()}
    places |= {"LOCAL_RANK": context.get_local_rank(), "LOCAL_WORLD_SIZE": context.get_local_world_size()}
    os.environ.update({name: str(value) for name, value in places.items()})  # as torchrun does, for the user's code
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as Ray does, so that a timeout ends the worker
    dist.init_process_group(backend, file.as_uri(), timedelta(seconds=timeout_seconds), size, rank)


@contextmanager
def torch_config(
    timeout_seconds: int, backend: str = "gloo", mailbox: ActorHandle | None = None
) -> Iterator[TorchConfig]:
    """On loopback, workers meet through a file: torch's TCP store listens everywhere, and looks clients up in DNS."""
    with scratch_folder() as directory:
        folder = str(directory) if ray.util.get_node_ip_address() in ("127.0.0.1", "::1") else None
        yield _Config(backend=backend, timeout_s=timeout_seconds, mailbox=mailbox, rendezvous_folder=folder)


class FailureNews(ray.train.UserCallback):
    def __init__(self, mailbox: ActorHandle) -> None:
        self._mailbox = mailbox

    def after_exception(self, run_context: object, worker_exceptions: dict[int, Exception]) -> None:
        post(self._mailbox, Workers.FAILED)
