"""What a report reads from a run folder."""

import base64
import io
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image

from raytrain_jobs.errors import InputError
from raytrain_jobs.reports.charts import Point
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import VALIDATION_FILE, latest_previews, read_history
from raytrain_jobs.storage.lock import has_driver
from raytrain_jobs.storage.recipe import stored_values
from raytrain_jobs.storage.search import TRIALS
from raytrain_jobs.storage.status import STATUS_FILE, Status, read_status

_PICTURE_SIZE = (1400, 700)


def true_state(folder: RunFolder, state: str) -> str:
    """A killed driver cannot say so, but it no longer holds the lock. A trial's driver is its search's."""
    above, name = folder.split()[0].split()
    is_live = state != "running" or has_driver(folder) or (name == TRIALS and has_driver(above))
    return state if is_live else "interrupted"


@dataclass
class Run:
    folder: RunFolder
    label: str

    @cached_property
    def status(self) -> Status:
        if not self.folder.is_file(STATUS_FILE):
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
        """By split and name."""
        curves = defaultdict(list)
        for row in read_history(self.folder):
            curves[row["split"], row["name"]].append((row["step"], row["value"]))
        return curves

    @property
    def best_score(self) -> float | None:
        return self.status.best.metrics.get(self.status.headline or "") if self.status.best else None

    @cached_property
    def validation(self) -> dict[str, Any]:
        return self.folder.read_json(VALIDATION_FILE) if self.folder.is_file(VALIDATION_FILE) else {}

    def worst_pictures(self) -> dict[str, str]:
        return self._embedded(self.validation.get("worst", {}))

    def previews(self) -> dict[str, str]:
        return self._embedded({name.removeprefix("previews/"): name for name in latest_previews(self.folder)})

    def _embedded(self, files: dict[str, str]) -> dict[str, str]:
        pictures = {}
        for caption, name in files.items():
            with suppress(OSError), Image.open(io.BytesIO(self.folder.read(name))) as image:  # a live run replaces them
                image.thumbnail(_PICTURE_SIZE)
                image.convert("RGB").save(content := io.BytesIO(), "JPEG", quality=88)
                pictures[caption] = "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
        return pictures
