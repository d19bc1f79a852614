"""Tasks whose input is a camera."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytrain_jobs.config.loading import JobT
from raytrain_jobs.engine.task import Task


class CameraTask(Task[JobT]):
    """What `predict` and `load` need to render new views."""

    @abstractmethod
    def predict_camera(self, model: Any, camera: dict[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def predict(self, model: Any, source: Path, out: Path) -> Iterable[Path]:
        """Renders the cameras of a file into `out`, yielding each picture as it is written."""

    @abstractmethod
    def orbit(self, model: Any, out: Path) -> Iterable[Path]: ...
