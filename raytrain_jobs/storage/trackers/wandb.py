"""Weights & Biases. WANDB_PROJECT, WANDB_ENTITY, WANDB_MODE and WANDB_DIR say where."""

import os
from collections.abc import Mapping
from typing import Any

import wandb

from raytrain_jobs.storage.trackers import Tracker


class WandbTracker(Tracker):
    def __init__(self, identity: str, job: dict[str, Any]) -> None:
        settings = wandb.Settings(console="off", silent=True, init_timeout=30, resume="allow", reinit="create_new")
        project = os.environ.get("WANDB_PROJECT", "raytrain-jobs")
        self._run = wandb.init(project=project, id=identity, name=job["name"], config=job, settings=settings)

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))
