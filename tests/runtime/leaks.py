"""What a test has left on the shared Ray."""

import os
import signal
import time

import pytest
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.state import list_actors

PATIENCE_SECONDS = 30


def held():
    """Ray's own tables, read without the package."""
    groups = [name for name, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"]
    free = ray.available_resources()
    short = {
        name: total - free.get(name, 0) for name, total in ray.cluster_resources().items() if name in ("CPU", "GPU")
    }
    return groups, {name: amount for name, amount in short.items() if amount}


def require_all_back():
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(left := held()) and time.monotonic() < deadline:
        time.sleep(0.1)
    if any(left):
        _clear()
        pytest.fail(f"The test has left placement groups or resources on the shared Ray: {left}", pytrace=False)


def live_actors():
    return list_actors(filters=[("state", "=", "ALIVE")], raise_on_missing_output=False)


def _clear():
    for actor in live_actors():
        if actor.class_name == "TrainController":  # it would start its workers again
            os.kill(actor.pid, signal.SIGKILL)
    for name in held()[0]:
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
