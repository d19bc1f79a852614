"""Crowd counting."""

from typing import Any

__all__ = ["train_loop_per_worker"]


def train_loop_per_worker(config: dict[str, Any]) -> None:
    """Trains the job `config`, a plain dict, on each worker of a TorchTrainer."""
    from raytrain_jobs.runtime.ray_worker import train_on_ray_worker
    from raytrain_jobs.tasks.counting.task import CountingTask

    train_on_ray_worker(CountingTask, {"task": "counting", **config})
