"""Starts a Ray head and worker nodes on this machine, on loopback only, to try `submit` on. Ctrl-C ends them.

export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
python cluster/local.py --nodes 2 --cpus 1
python cluster/local.py --node '{}' --node '{"labels": {"pool": "fast"}, "resources": {"licence": 1}}'
"""

import argparse
import json
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

_LOOPBACK_ONLY = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_NO_CLOUD_FILE = "ray_bootstrap_config.yaml"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=2, help="with the head")
    parser.add_argument("--cpus", type=int, default=1, help="of each node")
    parser.add_argument("--port", type=int, default=8265, help="of the dashboard and job server")
    parser.add_argument("--node", type=json.loads, action="append", default=[], help="a node's options, head first")
    arguments = parser.parse_args()
    own = arguments.node + [{}] * (arguments.nodes - len(arguments.node))
    if not os.environ.get("RAY_AUTH_TOKEN"):
        parser.error("set RAY_AUTH_TOKEN first, here and where you submit")
    with tempfile.TemporaryDirectory() as home:
        # Your own home, and the one file that keeps Ray from asking cloud metadata services where it is.
        for entry in Path.home().iterdir():
            if entry.name != _NO_CLOUD_FILE:
                Path(home, entry.name).symlink_to(entry)
        Path(home, _NO_CLOUD_FILE).write_text("{}\n")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # jobs run `python`
        os.environ.update(_LOOPBACK_ONLY, HOME=home, PATH=path)
        from ray.cluster_utils import Cluster  # Ray reads those settings as it is imported

        node = {"num_cpus": arguments.cpus, "num_gpus": 0}
        own = [{"dashboard_agent_listen_port": free_port()} | options for options in own]
        cluster = Cluster(initialize_head=True, head_node_args=node | {"dashboard_port": arguments.port} | own[0])
        try:
            for number, options in enumerate(own[1:], start=1):
                # In one folder, a node that unpacks a job would delete it under the others.
                cluster.add_node(**node | options, runtime_env_dir_name=f"runtime_resources_{number}")
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            print(
                f"Ready: --address http://127.0.0.1:{arguments.port} for submit, or run.address={cluster.address}",
                flush=True,
            )
            signal.pause()
        except KeyboardInterrupt:
            pass
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main()
