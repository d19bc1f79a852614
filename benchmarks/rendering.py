"""CPU seconds of training until a scene at 100 x 100 reaches a PSNR, on one thread. Validating is not counted."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import raytrain_jobs
from benchmarks.jobs import rendering_job
from benchmarks.measure import Result, Setting, interleave, ratio, summary
from raytrain_jobs.tasks import find_task
from raytrain_jobs.tasks.rendering.splats.training import SplatTraining
from raytrain_jobs.tasks.rendering.training import RenderingTraining

_MOST_SECONDS = 300
_GRID = {
    "model": {"name": "grid", "resolution": 24, "growth": [[50, 48], [200, 80]]},
    "optimizer": {"lr": 0.3},
    "train": {"steps": 1500, "batch_size": 1024, "micro_batch_size": 1024},
}
_NERF = {
    "model": {"name": "nerf", "width": 64, "depth": 4, "samples": 32, "fine_samples": 0},
    "optimizer": {"lr": 0.005},
    "train": {"steps": 10**4, "batch_size": 512, "micro_batch_size": 512},
}


_SPLATS = {
    "model": {"name": "splats", "budget": 10_000, "dilation": 0.1},
    "schedule": {"name": "constant"},
    "train": {"steps": 600, "batch_size": 1, "micro_batch_size": 1},
}


class Racing:
    goal: float
    scores: list[tuple[float, float]]

    def adapt(self, model, step):
        if step == 0:
            self._seconds, self._since = 0.0, None
        self._since = self._since or time.process_time()
        return super().adapt(model, step)

    def evaluate(self, model, batch):
        if self._since:
            self._seconds, self._since = self._seconds + time.process_time() - self._since, None
        return super().evaluate(model, batch)

    def score_sample(self, totals):
        return super().summarise(totals).metrics  # one view's score must not end the race

    def summarise(self, totals):
        found = super().summarise(totals)
        if "views" in totals:
            self.scores.append((self._seconds, found.metrics["psnr"]))
            if found.metrics["psnr"] >= self.goal or self._seconds > _MOST_SECONDS:
                os.kill(os.getpid(), signal.SIGINT)
        return found


class RacingField(Racing, RenderingTraining):
    pass


class RacingSplats(Racing, SplatTraining):
    def build_model(self, first_start):
        """It compiles the kernels, or loads them, before the clock starts."""
        model = super().build_model(first_start)
        self.step(model, self.data.collate([self.data.training_samples().load(0)])).loss.backward()
        model.zero_grad()
        return model


FIELD, SPLATS = (
    replace(find_task({"task": "rendering"}), training=f"{__name__}:{name}") for name in ("RacingField", "RacingSplats")
)


def _race(setting: Setting, goal: float, recipe: dict, validate_every: int) -> float:
    """Between the two validations on either side of the goal; the time limit if it is never reached."""
    Racing.goal, Racing.scores = goal, []
    train = recipe["train"] | {"validate_every": validate_every}
    task = f"{__name__}:{'SPLATS' if recipe is _SPLATS else 'FIELD'}"
    job = recipe | rendering_job(setting, train, cpus=1, gpu=False) | {"task": task}
    with suppress(raytrain_jobs.RunStopped):
        raytrain_jobs.train(job | {"schedule": recipe.get("schedule", {"name": "exponential"})})
    for (before, low), (after, high) in pairwise([Racing.scores[0], *Racing.scores]):
        if high >= goal:
            return after - (after - before) * (high - goal) / (high - low or 1)
    return _MOST_SECONDS


def measure(setting: Setting) -> Iterator[Result]:
    contenders = {"grid": partial(_race, setting, 22, _GRID, 10), "nerf": partial(_race, setting, 22, _NERF, 100)}
    seconds = interleave(contenders, setting.repeats)
    yield ratio("CPU time to 22 dB, a 4 x 64 NeRF against the grid", seconds["nerf"], seconds["grid"], "s", least=10)
    yield summary("CPU seconds of the grid to 30 dB", [_race(setting, 30, _GRID, 100)], most=60)
    to_30 = [_race(setting, 30, _SPLATS, 25) for _ in range(setting.repeats)]
    yield summary("CPU seconds of splats to 30 dB", to_30, most=12)
