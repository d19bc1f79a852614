"""Before training, each node proves that it can read the data and write the run folder. It imports no torch."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_jobs.data.listing import files_below
from raytrain_jobs.data.paths import Access, data_path, open_in_place
from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.placement import Node, Placement
from raytrain_jobs.storage.folder import RunFolder, unique_stamp

_PROBES = ".probes"
_SHARED = "use a bucket (s3://... or gs://...), or a folder that is mounted on every node at the same path"
_WAIT_SECONDS = 60


def probe_nodes(run: RunFolder, data_root: str, placement: Placement) -> None:
    """Those that could hold a worker. Nodes that come later, or do not answer now, are probed by their worker."""
    here = ray.get_runtime_context().get_node_id()
    others = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here)
    nodes = [node for node in others if placement.room_on(Node(node["Resources"], node["Labels"]))]
    if not nodes:
        return
    marker = f"{_PROBES}/{unique_stamp()}"
    run.write(marker, b"")
    try:
        probe = ray.remote(num_cpus=0, max_retries=0)(problem_here)
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        calls = [probe.options(scheduling_strategy=place).remote(run, marker, data_root) for place in places]
        for call in ray.wait(calls, num_returns=len(calls), timeout=_WAIT_SECONDS)[0]:
            try:
                problem = ray.get(call)
            except ray.exceptions.RayError:
                continue
            if problem:
                raise InputError(problem)
    finally:
        run.delete(_PROBES)


def problem_here(run: RunFolder, marker: str, data_root: str | None, of_storage: RunFolder | None = None) -> str | None:
    """`marker` is a file that the driver has written into `run`, whose storage is by default the folder above."""
    node, storage = f"the node {ray.util.get_node_ip_address()}", (of_storage or run.split()[0]).location
    try:
        if not run.exists(marker):
            return f"run.storage is {storage}, which {node} does not share with the driver; {_SHARED}."
        run.write(own := f".probe-{ray.get_runtime_context().get_worker_id()}", b"")
        run.delete(own)
    except OSError as error:
        return f"run.storage is {storage}, which {node} cannot write ({error}); give that node access."
    if data_root is None:
        return None
    try:
        root = data_path(data_root, Access(cache_mb=0))
        if not root.is_dir():
            return f"data.root is {data_root}, which {node} does not have; {_SHARED}."
        if file := next(files_below(root), None):
            is_large = file.stat().st_size > 2**20  # it may be a shard of gigabytes
            with open_in_place(file, read_ahead=1) if is_large else file.open("rb") as stream:
                stream.read(1)
    except (OSError, InputError) as error:
        return f"data.root is {data_root}, which {node} cannot read ({error}); give that node access."
    return None
