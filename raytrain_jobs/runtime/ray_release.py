"""Gives back what a controller of Ray Train held when it was killed.

Ray frees a placement group only once both the actor and the job that made it are dead, and its own cleaner is
the first thing that an abort stops. It has no public way to tell which actor made a group.
"""

import ray
from ray._private.state import state as cluster_state
from ray.core.generated.gcs_pb2 import PlacementGroupTableData
from ray.train.v2._internal.execution.scaling_policy.autoscaling_coordinator_client import (
    TrainAutoscalingCoordinatorClient,
)
from ray.util.placement_group import PlacementGroup


def is_dead(actor_id: str) -> bool:
    return cluster_state.actor_table(actor_id).get("State") in ("DEAD", None)


def release_abandoned_groups() -> None:
    """Removes the placement groups of this job's dead controllers, and with them their workers."""
    job = ray.get_runtime_context().get_job_id()
    for row in cluster_state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(row)
        if group.state == PlacementGroupTableData.REMOVED or group.creator_job_id.hex() != job:
            continue
        creator = cluster_state.actor_table(group.creator_actor_id.hex())
        if (creator.get("ActorClassName"), creator.get("State")) == ("TrainController", "DEAD"):
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def withdraw_request(run_id: str) -> None:
    """Else the autoscaler keeps its machines for three more minutes, and an elastic run waits for them."""
    TrainAutoscalingCoordinatorClient(f"train-{run_id}").cancel_resource_request()
