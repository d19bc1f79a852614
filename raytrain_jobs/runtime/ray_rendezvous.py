"""How the workers of a cluster on loopback find each other.

Torch's TCP store listens on every interface and looks its clients up in DNS. A file does neither.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.train.torch import config as torch_backend

from raytrain_jobs.storage.folder import unique_stamp


class _FileBackend(torch_backend._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        store = Path(backend_config.directory, unique_stamp())
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        size = len(worker_group)
        worker_group.execute(torch_backend._set_torch_distributed_env_vars)
        setup = torch_backend._setup_torch_process_group
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, setup, backend, rank, size, f"file://{store}", backend_config.timeout_s
                )
                for rank in range(size)
            ]
        )


class _FileConfig(torch_backend.TorchConfig):
    def __init__(self, directory: str, timeout_s: int) -> None:
        super().__init__(timeout_s=timeout_s)
        self.directory = directory

    @property
    def backend_cls(self) -> type:
        return _FileBackend


@contextmanager
def torch_config(timeout_seconds: int) -> Iterator[torch_backend.TorchConfig]:
    if ray.util.get_node_ip_address() not in ("127.0.0.1", "::1"):
        yield torch_backend.TorchConfig(timeout_s=timeout_seconds)
        return
    with tempfile.TemporaryDirectory(prefix="raytrain-jobs-") as directory:
        yield _FileConfig(directory, timeout_seconds)
