"""Connects to an existing Ray cluster, or starts a private one that stays on this machine."""

import gc
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader

from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.garbage import THRESHOLDS

_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # even "disabled" is reported once
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray finds its address with a socket towards 8.8.8.8
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine
}


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def private_settings() -> Iterator[dict[str, str]]:
    """Keeps a Ray that starts inside off the network and out of the home folder.

    Yields the environment for Ray's daemons. Their HOME holds the one file that stops the head from
    asking three clouds' metadata services where it is.
    """
    # With a token given, Ray writes none to ~/.ray.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", secrets.token_hex(32))}
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-jobs-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        stack.enter_context(environment(_LOOPBACK_ONLY | token))
        # Ray read this setting when it was imported, and it remembers the first token that it saw.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _connection(daemon_environment: dict[str, str], **options: Any) -> Iterator[None]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Under `uv run`, Ray would upload the working directory and build a new virtualenv.
        with environment(daemon_environment), patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):
            ray.init(**options)
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has set a handler of its own
        yield
    finally:
        ray.shutdown()


@contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    workers = {
        "env_vars": {"HOME": str(Path.home())},  # for credentials and model caches
        "worker_process_setup_hook": lambda: gc.set_threshold(*THRESHOLDS),  # a lambda travels without this package
    }
    # Out of reach of a SIGTERM to our process group, which must leave time to save. Linux ends them when we end.
    spawn = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    # The dashboard stays on: without it Ray cannot free the resources of a run that was aborted.
    with (
        private_settings() as daemons,
        patch.object(services, "ConsolePopen", spawn),
        _connection(daemons, address="local", num_cpus=cpus, runtime_env=workers),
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
            raise InputError(
                f"Cannot join the Ray cluster at {address} ({str(error).splitlines()[0]}); "
                "check run.address, RAY_ADDRESS and RAY_AUTH_TOKEN."
            ) from error
        yield
