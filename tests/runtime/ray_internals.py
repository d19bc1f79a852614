"""Where tests look behind Ray's public API, to provoke or to see what the compatibility module deals with."""

import ray
from ray._private.state import state
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

from raytrain_jobs.runtime import ray_features


def autoscaler_requests():
    if not ray_features.has(ray_features.ELASTIC_WORKERS, ray.__version__):
        return []
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator

    coordinator = default_autoscaling_coordinator.get_or_create_autoscaling_coordinator()
    return ray.get(coordinator.__ray_call__.remote(lambda self: list(self._ongoing_reqs)))


def pretend_autoscaler(monkeypatch, resources, most):
    config = ClusterConfig(node_group_configs=[NodeGroupConfig(name="large", resources=resources, max_count=most)])
    monkeypatch.setattr(state, "get_cluster_config", lambda: config)


def move_everything(monkeypatch):
    """As a later Ray might."""

    def import_module(name):
        raise ImportError(name)

    monkeypatch.setattr("raytrain_jobs.runtime.ray_compat.import_module", import_module)
