"""All that this package needs of Ray and Ray has no public way to do. No other module names a private part of it.

Each use says why it is needed, and what happens on a Ray that has moved that part.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import ray
from pyarrow import fs
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup

from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.process import environment

log = logging.getLogger(__name__)
P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F")
_MOVED = (ImportError, AttributeError, TypeError)
_UNLIMITED_NODES = 10**6
_AT_IMPORT = dict(os.environ)
LOGGERS_THAT_MISS_THE_DASHBOARD = ["ray.train.v2._internal.execution.controller.placement_group_cleaner"]
"""Why: without one it warns every second; `release_abandoned_groups` does its work. Fallback: a longer log."""


def _or_else(fallback: F) -> Callable[[Callable[P, R]], Callable[P, R | F]]:
    def guard(function: Callable[P, R]) -> Callable[P, R | F]:
        @wraps(function)
        def guarded(*arguments: P.args, **options: P.kwargs) -> R | F:
            try:
                return function(*arguments, **options)
            except _MOVED:
                log.debug("Ray %s has moved what %s uses.", ray.__version__, function.__name__, exc_info=True)
                return fallback

        return guarded

    return guard


@_or_else(False)
def _replace(stack: ExitStack, module: str, name: str, change: Callable[[Any], Any]) -> bool:
    holder = import_module(module)
    before = getattr(holder, name)
    setattr(holder, name, change(before))
    stack.callback(setattr, holder, name, before)
    return True


@_or_else(False)
def _read_token_again() -> bool:
    raylet = import_module("ray._raylet")
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()
    return True


@contextmanager
def loopback_and_token(settings: dict[str, str]) -> Iterator[None]:
    """Makes this process's Ray follow these environment variables.

    Why: Ray reads them once, as it is imported, and the calling program may have imported it.
    Fallback: no private Ray starts, unless they were set before the import. It must never listen on the network.
    """
    with ExitStack() as stack:
        stack.callback(_read_token_again)
        stack.enter_context(environment(settings))
        is_loopback = _replace(stack, "ray._private.ray_constants", "ENABLE_RAY_CLUSTER", lambda _: False)
        if not (is_loopback and _read_token_again()) and settings.items() - _AT_IMPORT.items():
            names = ", ".join(name if "TOKEN" in name else f"{name}={value}" for name, value in settings.items())
            raise InputError(
                f"Ray {ray.__version__} cannot be kept off the network from inside this process; "
                f"before Python starts, set {names}. Or set run.address or run.workers=0."
            )
        yield


def stop_cloud_lookups(home: Path) -> None:
    """For the HOME of Ray's daemons.

    Why: without this file the head asks three clouds' metadata services where it is, and no setting stops that.
    Fallback: none. A test traces every connection of a local run.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")


def daemons_in_own_session() -> AbstractContextManager[object]:
    """Why: a SIGTERM to our process group must leave Ray alive while the run saves. Linux ends them when we end.

    Fallback: such a signal ends Ray too, and the run continues from its last checkpoint.
    """
    stack = ExitStack()
    apart = sys.platform == "linux"
    _replace(stack, "ray._private.services", "ConsolePopen", lambda spawn: partial(spawn, start_new_session=apart))
    return stack


def without_uv_upload() -> AbstractContextManager[object]:
    """Why: under `uv run`, Ray uploads the working directory and builds a virtualenv. The switch is read at import.

    Fallback: it does so, unless the user sets RAY_ENABLE_UV_RUN_RUNTIME_ENV=0.
    """
    stack = ExitStack()
    _replace(stack, "ray._private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", lambda _: False)
    return stack


def _cluster_state() -> Any:
    return import_module("ray._private.state").state


@_or_else(None)
def autoscaler_groups() -> list[tuple[int, dict[str, float]]]:
    """The most nodes of each kind that the autoscaler may start, and their resources.

    Why: `ray.nodes()` does not tell a cluster that is too small from one that will grow, and Ray waits on both.
    Fallback: None. A job that the live nodes cannot hold then queues, and is not refused.
    """
    config = _cluster_state().get_cluster_config()
    groups = (group for group in (config.node_group_configs if config else ()) if group.max_count)
    return [(group.max_count if group.max_count > 0 else _UNLIMITED_NODES, dict(group.resources)) for group in groups]


class Controller(NamedTuple):
    """The actor in which Ray Train drives a run."""

    handle: ActorHandle
    actor_id: str
    run_id: str

    def abort(self) -> None:
        """Lets it end the run tidily. Fallback: the caller kills it when it does not end."""
        _or_else(None)(lambda: self.handle.abort.remote())()


@_or_else(None)
def controller_link(tell: Callable[[Controller], None]) -> object:
    """A callback for `RunConfig` that calls `tell` inside the controller, once it has started.

    Why: Ray's one public way to end a run is to end the process that called `fit`, which may be the user's.
    Fallback: None. A run that ends early then keeps its workers until this process leaves the cluster.
    """

    def after_controller_start(self: object, train_run_context: Any) -> None:
        here = ray.get_runtime_context()
        tell(Controller(here.current_actor, here.get_actor_id(), getattr(train_run_context, "run_id", "")))

    base = import_module("ray.train.v2._internal.execution.callback").ControllerCallback
    return type("ControllerLink", (base,), {"after_controller_start": after_controller_start})()


def _groups_of_this_job() -> Iterator[tuple[PlacementGroup, str | None, bool]]:
    """Each live placement group, the actor that made it if one did, and whether it has been placed."""
    table = import_module("ray.core.generated.gcs_pb2").PlacementGroupTableData
    job = ray.get_runtime_context().get_job_id()
    for row in map(table.FromString, _cluster_state()._connect_and_get_accessor().get_placement_group_table()):
        if row.state != table.REMOVED and row.creator_job_id.hex() == job:
            group = PlacementGroup(ray.PlacementGroupID(row.placement_group_id))
            maker = ray.ActorID(row.creator_actor_id) if row.creator_actor_id else ray.ActorID.nil()
            yield group, None if maker.is_nil() else maker.hex(), row.state == table.CREATED


@_or_else(False)
def has_machines(controller: Controller | None) -> bool:
    """Whether a placement group of this controller, or else of this process, has been placed.

    Why: Ray's public tables do not say who made a group.
    Fallback: False, so the time that workers take to start counts as time in the queue.
    """
    own = controller.actor_id if controller else ray.get_runtime_context().get_actor_id()
    return any(is_placed and maker == own for _, maker, is_placed in _groups_of_this_job())


@_or_else(True)
def is_dead(controller: Controller) -> bool:
    """Why: the state API needs the dashboard, which a cluster may lack. Fallback: True, without waiting."""
    return _cluster_state().actor_table(controller.actor_id).get("State") in ("DEAD", None)


@_or_else(None)
def release_abandoned_groups() -> None:
    """Removes the placement groups of this job's dead controllers, and with them their workers.

    Why: Ray's own cleaner knows only groups whose workers have started, and is the first thing that an abort stops.
    Fallback: what it misses is freed when this process leaves the cluster.
    """
    for group, maker, _ in _groups_of_this_job():
        actor = _cluster_state().actor_table(maker) if maker else {}
        if (actor.get("ActorClassName"), actor.get("State")) == ("TrainController", "DEAD"):
            ray.util.remove_placement_group(group)


@_or_else(None)
def withdraw_request(controller: Controller) -> None:
    """Why: a killed controller leaves its request with the autoscaler, and an elastic run waits behind it.

    Fallback: the request expires after three minutes. Ray 2.53 makes none.
    """
    client = import_module("ray.train.v2._internal.execution.scaling_policy.autoscaling_coordinator_client")
    client.TrainAutoscalingCoordinatorClient(f"train-{controller.run_id}").cancel_resource_request()


@_or_else(None)
def trainer_storage() -> tuple[str, fs.FileSystem]:
    """In a worker of the user's own TorchTrainer: the run's folder.

    Why: a worker's public context has only the run's name. Fallback: None, for that name in the job's `run.storage`.
    """
    storage = import_module("ray.train").get_context().get_storage()
    return storage.experiment_fs_path, storage.storage_filesystem
