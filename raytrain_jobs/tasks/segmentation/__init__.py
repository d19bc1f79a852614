"""Semantic segmentation."""

from typing import Any

from raytrain_jobs import tasks
from raytrain_jobs.tasks.segmentation.config import SegmentationJob

__all__ = ["train_loop_per_worker"]

TASK = tasks.TaskDefinition(
    SegmentationJob,
    data=f"{__name__}.data:SegmentationData",
    training=f"{__name__}.training:SegmentationTraining",
    predictor=f"{__name__}.predictor:SegmentationPredictor",
)


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Trains the job `config`, a plain dict, on each worker of a TorchTrainer."""
    tasks.train_loop_per_worker({"task": "segmentation", **config})
