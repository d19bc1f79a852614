"""Run by test_own_cluster.py in a process of its own: a driver on a cluster that loses one of its two nodes."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

from ray.cluster_utils import Cluster

import raytrain_jobs
from raytrain_jobs.runtime.process import environment
from raytrain_jobs.runtime.ray_cluster import private_settings
from tests.support import checkpoints, wait_for
from tests.toy import happened


def take_node_away(cluster, node, job):
    """As a cloud takes a spot machine: notice first, and then it is gone."""
    root = Path(job["data"]["root"])
    wait_for(lambda: happened(job) == ["pause-5"], 200)
    notice = [
        "--reason",
        "DRAIN_NODE_REASON_PREEMPTION",
        "--reason-message",
        "a test",
        "--deadline-remaining-seconds",
        "12",
    ]
    drain = [
        Path(sys.executable).with_name("ray"),
        "drain-node",
        "--address",
        cluster.address,
        "--node-id",
        node.node_id,
    ]
    subprocess.run([*drain, *notice], check=True)
    time.sleep(4)
    (root / "go-5").touch()
    wait_for(lambda: "pause-8" in happened(job) and checkpoints(root / "runs" / "toy"))
    cluster.remove_node(node, allow_graceful=False)
    (root / "happened-node-removed").touch()


def main(job):
    quick = {"RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.5", "RAY_health_check_period_ms": "500"}
    with private_settings() as daemons, environment(quick):
        with environment(daemons):
            cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1})
            node = cluster.add_node(num_cpus=1)
        try:
            threading.Thread(target=take_node_away, args=(cluster, node, job), daemon=True).start()
            raytrain_jobs.train(job, f"run.address={cluster.address}", "run.workers=[1, 2]")
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
