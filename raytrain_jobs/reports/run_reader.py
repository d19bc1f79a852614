"""What a page or a listing shows of one run, read as it is asked for."""

import base64
import io
from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from raytrain_jobs.errors import InputError
from raytrain_jobs.reports.charts import Point, thinned
from raytrain_jobs.run_files import PREVIEWS
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import history_parts, latest_previews
from raytrain_jobs.storage.lock import has_driver
from raytrain_jobs.storage.records import (
    Scores,
    Status,
    is_in_live_search,
    read_status,
)
from raytrain_jobs.storage.stored import stored_values
from raytrain_jobs.storage.timing import Timing, read_timing
from raytrain_jobs.storage.weights import best_scores, read_details

_PICTURE_SIZE = (1400, 700)


def true_state(folder: RunFolder, state: str) -> str:
    """A killed driver cannot say so, but it no longer holds the lock."""
    return state if state != "running" or has_driver(folder) or is_in_live_search(folder) else "interrupted"


@dataclass
class RunReader:
    folder: RunFolder
    label: str

    @cached_property
    def status(self) -> Status:
        if not self.folder.is_run:
            raise InputError(f"{self.folder.location} is not a run folder; give one, such as runs/NAME.")
        return read_status(self.folder)

    @cached_property
    def state(self) -> str:
        return true_state(self.folder, self.status.state)

    @cached_property
    def job(self) -> dict[str, Any]:
        return stored_values(self.folder)

    @cached_property
    def curves(self) -> dict[tuple[str, str], list[Point]]:
        """By split and name, with as many points as a chart shows."""
        steps: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        values: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        for part in history_parts(self.folder):
            lists = part.group_by(["split", "name"], use_threads=False).aggregate([("step", "list"), ("value", "list")])
            for split, name, of_step, of_value in zip(*lists.columns, strict=True):
                steps[split.as_py(), name.as_py()].frombytes(of_step.values.to_numpy().astype(float).tobytes())
                values[split.as_py(), name.as_py()].frombytes(of_value.values.to_numpy().tobytes())
        return {key: thinned(np.column_stack([steps[key], values[key]])) for key in steps}

    @cached_property
    def best(self) -> Scores | None:
        return best_scores(self.folder, self.status.best)

    @property
    def best_score(self) -> float | None:
        return self.best.metrics.get(self.status.headline or "") if self.best else None

    @cached_property
    def validation(self) -> dict[str, Any]:
        return read_details(self.folder, self.best)

    @cached_property
    def timing(self) -> Timing:
        return read_timing(self.folder)

    def worst_pictures(self) -> dict[str, str]:
        return self._embedded(self.validation.get("worst", {}))

    def previews(self) -> dict[str, str]:
        return self._embedded({name.removeprefix(f"{PREVIEWS}/"): name for name in latest_previews(self.folder)})

    def _embedded(self, files: dict[str, str]) -> dict[str, str]:
        pictures = {}
        for caption, name in files.items():
            with suppress(OSError), Image.open(io.BytesIO(self.folder.read(name))) as image:  # a live run replaces them
                image.thumbnail(_PICTURE_SIZE)
                image.convert("RGB").save(content := io.BytesIO(), "JPEG", quality=88)
                pictures[caption] = "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
        return pictures
