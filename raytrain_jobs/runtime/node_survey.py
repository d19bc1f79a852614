"""Prints what each node of a Ray cluster has installed. `submit` runs this text there, before it sends the package.

So it imports nothing of the package, and keeps to what any Python that Ray supports can run.
"""

import json
import os
import platform
from importlib import metadata, util
from typing import Any

MARK = "raytrain-jobs-survey "
QUESTION = "RAYTRAIN_JOBS_SURVEY"
_WAIT_SECONDS = 60


def installed(distributions: list[str], modules: list[str]) -> dict[str, Any]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in distributions}
    return {
        "python": platform.python_version(),
        "versions": {name: distribution.version for name, distribution in found.items() if distribution},
        "modules": [name for name in modules if util.find_spec(name)],
    }


def main() -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    question = json.loads(os.environ[QUESTION])
    ray.init(log_to_driver=False)
    here, ask = ray.get_runtime_context().get_node_id(), ray.remote(num_cpus=0, max_retries=0)(installed)
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    places = {name: NodeAffinitySchedulingStrategy(name, soft=False) for name in nodes if name != here}
    calls = {ask.options(scheduling_strategy=place).remote(**question): name for name, place in places.items()}
    answers = {here: installed(**question)}
    for call in ray.wait(list(calls), num_returns=len(calls), timeout=_WAIT_SECONDS)[0] if calls else ():
        try:
            answers[calls[call]] = ray.get(call)
        except ray.exceptions.RayError:  # it has gone; a worker on it would not start either
            continue
    for name, answer in answers.items():
        node = {"address": nodes[name]["NodeManagerAddress"], "is_driver": name == here}
        node.update(resources=nodes[name]["Resources"], labels=nodes[name].get("Labels", {}))
        print(MARK + json.dumps({**node, **answer}))


if __name__ == "__main__":
    main()
