"""For `drill`: a task's loop in which the last worker kills itself at given steps."""

import os
import signal
import time
from collections.abc import Callable
from typing import Any

import ray.train

from raytrain_jobs.engine.task import Task
from raytrain_jobs.runtime.ray_worker import train_on_ray_worker
from raytrain_jobs.storage.folder import RunFolder


def sabotaged_loop(
    find_task: Callable[[dict[str, Any]], type[Task]], run: RunFolder, kill_at: tuple[int, ...], config: dict[str, Any]
) -> None:
    task_type = find_task(config)  # here, since only the job says where a user's own module is
    context = ray.train.get_context()
    is_victim = context.get_world_rank() == context.get_world_size() - 1

    def note_once(name: str) -> bool:
        is_new = not run.exists(name)
        if is_new:
            run.write_json(name, time.time())
        return is_new

    class Sabotaged(task_type):  # type: ignore[valid-type, misc]
        def adapt(self, model: Any, step: int) -> None:
            if is_victim and run.exists(f"drill/killed-{kill_at[0]}"):
                note_once("drill/recovered")
            if is_victim and step in kill_at and note_once(f"drill/killed-{step}"):
                os.kill(os.getpid(), signal.SIGKILL)
            super().adapt(model, step)

    train_on_ray_worker(Sabotaged, config)


def recovery_seconds(run: RunFolder, first_kill: int) -> float:
    """From the first kill until the restarted workers began a step."""
    return run.read_json("drill/recovered") - run.read_json(f"drill/killed-{first_kill}")
