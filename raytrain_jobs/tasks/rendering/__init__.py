"""Neural rendering of scenes and moving people."""

from typing import Any

from raytrain_jobs import tasks
from raytrain_jobs.tasks.rendering.config import RenderingJob

__all__ = ["train_loop_per_worker"]

TASK = tasks.TaskDefinition(
    RenderingJob,
    data=f"{__name__}.parts:data_for",
    training=f"{__name__}.parts:training_for",
    predictor=f"{__name__}.predictor:RenderingPredictor",
)


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Trains the job `config`, a plain dict, on each worker of a TorchTrainer."""
    tasks.train_loop_per_worker({"task": "rendering", **config})
