"""CPU seconds of training until a scene at 100 x 100 reaches a PSNR, on one thread. Validating is not counted."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

import raytrain_jobs
from benchmarks.jobs import rendering_job
from benchmarks.measure import Result, Setting, ratio, summary
from raytrain_jobs.tasks.rendering.task import RenderingTask

_MOST_SECONDS = 300


class Racing(RenderingTask):
    goal: float
    scores: list[tuple[float, float]]

    def adapt(self, model, step):
        if step == 0:
            self._seconds, self._since = 0.0, None
        self._since = self._since or time.process_time()
        super().adapt(model, step)

    def evaluate(self, model, batch):
        if self._since:
            self._seconds, self._since = self._seconds + time.process_time() - self._since, None
        return super().evaluate(model, batch)

    def summarise(self, totals):
        found = super().summarise(totals)
        if "views" in totals:
            self.scores.append((self._seconds, found.metrics["psnr"]))
            if found.metrics["psnr"] >= self.goal or self._seconds > _MOST_SECONDS:
                os.kill(os.getpid(), signal.SIGINT)
        return found


def _race(setting: Setting, goal: float, sections: dict, train: dict) -> list[tuple[float, float]]:
    Racing.goal, Racing.scores = goal, []
    job = rendering_job(setting, train, cpus=1, gpu=False) | {"task": f"{__name__}:Racing"} | sections
    with suppress(raytrain_jobs.RunStopped):
        raytrain_jobs.train(job)
    return Racing.scores


def _seconds_to(goal: float, scores: list[tuple[float, float]]) -> float:
    """Between the two validations on either side."""
    for (before, low), (after, high) in zip([(0.0, 0.0), *scores], scores, strict=False):
        if high >= goal:
            return before + (after - before) * (goal - low) / (high - low)
    return math.inf


def measure(setting: Setting) -> Iterator[Result]:
    growth = {"name": "grid", "resolution": 24, "growth": [[50, 48], [200, 80]]}
    recipe = {"model": growth, "optimizer": {"lr": 0.3}, "schedule": {"name": "exponential"}}
    grid = _race(
        setting, 30, recipe, {"steps": 1500, "validate_every": 25, "batch_size": 1024, "micro_batch_size": 1024}
    )
    network = {"name": "nerf", "width": 64, "depth": 4, "samples": 32, "fine_samples": 0}
    recipe = {"model": network, "optimizer": {"lr": 0.005}}
    nerf = _race(
        setting, 22, recipe, {"steps": 10**4, "validate_every": 100, "batch_size": 512, "micro_batch_size": 512}
    )
    slow, fast = min(_seconds_to(22, nerf), nerf[-1][0]), _seconds_to(22, grid)
    yield ratio("CPU time to 22 dB, a 4 x 64 NeRF against the grid", [slow], [fast], "s", least=10)
    yield summary(
        "CPU seconds of the grid to 30 dB",
        [min(_seconds_to(30, grid), _MOST_SECONDS)],
        most=60,
        detail=f"It ended at {grid[-1][1]:.1f} dB",
    )
