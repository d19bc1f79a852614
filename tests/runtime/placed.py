"""A task for jobs that are submitted, so it imports no more than a cluster's nodes need have."""

import json
import time
from pathlib import Path

import ray

from tests.toy import ToyTask


class Placed(ToyTask):
    """Notes the node that it trains on, and what it holds there. It dawdles while a file tells it to."""

    def adapt(self, model, step):
        root, here = Path(self.job.data.root), ray.get_runtime_context()
        place = {"pool": here.get_node_labels()["pool"], "holds": here.get_assigned_resources()}
        (root / f"place-{self.job.name}").write_text(json.dumps(place))
        time.sleep(0.2 * (root / f"slow-{self.job.name}").exists())
        super().adapt(model, step)
