"""Neural rendering of scenes and moving people."""

from typing import Any

__all__ = ["train_loop_per_worker"]


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Trains the job `config`, a plain dict, on each worker of a TorchTrainer."""
    from raytrain_jobs.runtime.ray_worker import train_on_ray_worker
    from raytrain_jobs.tasks.rendering.task import RenderingTask

    train_on_ray_worker(RenderingTask, {"task": "rendering", **config})
