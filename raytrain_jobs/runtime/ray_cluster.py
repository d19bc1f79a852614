"""Joins a Ray cluster or starts a private one on this machine, and tells what nodes it has."""

import gc
import logging
import os
import secrets
import shlex
import signal
import site
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
import torch

from raytrain_jobs.config.job import RunSection, local_cores
from raytrain_jobs.errors import InputError, TransientError
from raytrain_jobs.runtime import fork_server, ray_compat, ray_features
from raytrain_jobs.runtime.placement import Cluster, Node
from raytrain_jobs.runtime.process import GC_THRESHOLDS, environment, on_main_thread
from raytrain_jobs.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # even "disabled" is reported once
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine
}
_NO_IDLE_WORKERS = {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}
"""They would lack the runtime environment, and so never be used."""
_PRELOADED = ("numpy.random", "torch._dynamo", "ray.data", "ray.train.torch", "tensorboardX")
_PRELOADED_IF_IN_USE = ("ray.tune", "timm", "torchvision", "segmentation_models_pytorch", "scipy.ndimage")


@contextmanager
def private_settings() -> Iterator[dict[str, str]]:
    """Keeps a Ray that starts inside off the network and out of the home folder. Yields its daemons' environment."""
    read_at_import = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray finds its address with a socket towards 8.8.8.8
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),  # so none is written to ~/.ray
    }
    with ExitStack() as stack:
        home = stack.enter_context(scratch_folder())
        ray_compat.stop_cloud_lookups(home)
        stack.enter_context(environment(_LOOPBACK_ONLY))
        stack.enter_context(ray_compat.loopback_and_token(read_at_import))
        yield {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


class _StandardError:
    """Whatever that is now. Ray's log handlers keep the one that they were imported under, which may be closed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


@contextmanager
def _connection(daemon_environment: dict[str, str], **options: Any) -> Iterator[None]:
    for handler in (one for name in ("ray", "ray.data", "ray.tune") for one in logging.getLogger(name).handlers):
        if isinstance(handler, logging.StreamHandler) and type(handler).__module__.startswith("ray."):
            handler.stream = _StandardError()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with environment(daemon_environment), ray_compat.without_uv_upload(), ray_compat.daemons_in_own_session():
            ray.init(**options)
        if on_sigterm is not None and on_main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has set a handler of its own
        yield
    finally:
        ray.shutdown()


@contextmanager
def _forked_workers() -> Iterator[dict[str, str]]:
    """Yields the part of a runtime environment that has Ray's workers forked. That is untested beside a GPU."""
    can_fork = sys.platform == "linux" and ray_features.has(ray_features.FORKED_WORKERS, ray.__version__)
    if not can_fork or torch.cuda.is_available() or os.environ.get("RAYTRAIN_JOBS_FORK_WORKERS") == "0":
        yield {}
        return
    modules = [*_PRELOADED, *(name for name in _PRELOADED_IF_IN_USE if name in sys.modules)]
    one_thread = {"OMP_NUM_THREADS": "1"}  # as Ray gives a worker; the loop then sets torch's own
    with scratch_folder() as folder:
        command = [sys.executable, "-P", fork_server.__file__, "serve", str(folder), *modules]
        streams: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=one_thread | os.environ, start_new_session=True, **streams) as server:
            try:
                launcher = [sys.executable, "-P", "-S", fork_server.__file__, "launch", str(folder)]
                yield {"py_executable": shlex.join(launcher)}
            finally:
                server.kill()


@contextmanager
def local_ray(cpus: int, dashboard: bool = True) -> Iterator[None]:
    quiet = [] if dashboard else ray_compat.LOGGERS_THAT_MISS_THE_DASHBOARD

    def set_up_worker() -> None:  # a local function travels without this package
        gc.set_threshold(*GC_THRESHOLDS)
        for name in quiet:
            logging.getLogger(name).disabled = True

    workers = {
        "env_vars": {"HOME": str(Path.home())},  # for credentials and model caches
        "worker_process_setup_hook": set_up_worker,
    }
    options = {"address": "local", "num_cpus": cpus, "include_dashboard": dashboard}
    with (
        private_settings() as daemons,
        _forked_workers() as forked,
        _connection(daemons | _NO_IDLE_WORKERS, runtime_env=workers | forked, **options),
    ):
        yield


@contextmanager
def existing_ray(address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"run.address (or RAY_ADDRESS) is {address!r}; use `submit` for that cluster, or set run.address to local, "
            "or on one of its nodes to auto or the head's host:port."
        )
    with ExitStack() as stack:
        try:
            stack.enter_context(_connection({}, address=address))
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            problem = f"Cannot join the Ray cluster at {address} ({str(error).splitlines()[0]})"
            raise InputError(f"{problem}; check run.address, RAY_ADDRESS and RAY_AUTH_TOKEN.") from error
        yield


def is_private(settings: RunSection) -> bool:
    """Whether `ray_for` would start a Ray."""
    return not ray.is_initialized() and _address(settings) is None


def _address(settings: RunSection) -> str | None:
    address = settings.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address or None


@contextmanager
def ray_for(settings: RunSection) -> Iterator[Cluster]:
    """Uses the Ray that this process has joined, or the job's, or a private one."""
    if ray.is_initialized():
        yield _describe_cluster()
    elif address := _address(settings):
        with existing_ray(address):
            yield _describe_cluster()
    else:
        with local_ray(cpus_for_local_ray(settings), dashboard=False):  # nobody knows its token
            yield _describe_this_machine(settings)


def _describe_cluster() -> Cluster:
    live = [Node(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]]
    groups = ray_compat.autoscaler_groups()
    return Cluster(live, None if groups is None else [Node(resources, None, count) for count, resources in groups])


def _describe_this_machine(settings: RunSection) -> Cluster:
    """Ray counts the GPUs that the driver reports, whether or not this build of torch can use them."""
    (node,) = ray.nodes()
    resources = dict(node["Resources"])
    if resources.get("GPU") and settings.gpu is not False and not torch.cuda.is_available():
        problem = f"This machine has GPUs, but torch {torch.__version__} cannot use them"
        if settings.gpu is True or settings.accelerator_type:
            raise InputError(f"{problem}; `raytrain-jobs doctor` says why, and how to mend it.")
        log.warning("%s, so the run is on the CPU. `raytrain-jobs doctor` says why.", problem)
        del resources["GPU"]
    return Cluster([Node(resources, node["Labels"])], is_private=True)


def require_usable_gpu() -> None:
    """In a worker."""
    if ray.get_gpu_ids() and not torch.cuda.is_available():
        raise InputError(
            f"The node {ray.util.get_node_ip_address()} has GPUs, but its torch {torch.__version__} cannot use them; "
            "`raytrain-jobs doctor` with run.address says why. run.gpu=false uses its cores."
        )


@contextmanager
def ray_errors_explained() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        log.debug("Ray failed.", exc_info=True)
        kind = type(error).__name__
        raise TransientError(f"Ray itself failed ({kind}). The same command continues the run.") from error


def cpus_for_local_ray(settings: RunSection) -> int:
    """A private Ray is told that it has enough, so that a laptop can try more workers than cores."""
    cores, workers = local_cores(), max(1, settings.worker_range[0])
    if settings.workers == "auto" and settings.gpu:
        workers = max(1, torch.cuda.device_count() * int(1 / settings.gpu_share))
    wanted = workers * (1 if settings.cpus == "auto" else settings.cpus)
    if wanted > cores:
        log.warning("run.workers and run.cpus ask for %d cores and this machine has %d; it is slower.", wanted, cores)
    return max(cores, wanted)
