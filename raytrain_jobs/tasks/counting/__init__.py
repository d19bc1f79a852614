"""Crowd counting."""

from typing import Any

from raytrain_jobs import tasks
from raytrain_jobs.tasks.counting.config import CountingJob

__all__ = ["train_loop_per_worker"]

TASK = tasks.TaskDefinition(
    CountingJob,
    data=f"{__name__}.data:CountingData",
    training=f"{__name__}.training:CountingTraining",
    predictor=f"{__name__}.predictor:CountingPredictor",
)


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Trains the job `config`, a plain dict, on each worker of a TorchTrainer."""
    tasks.train_loop_per_worker({"task": "counting", **config})
