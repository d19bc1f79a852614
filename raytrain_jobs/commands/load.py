import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.trained import Trained, read_trained
from raytrain_jobs.engine.hardware import torch_threads
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.data_paths import data_path
from raytrain_jobs.vision.camera_task import CameraTask
from raytrain_jobs.vision.images import from_pillow, read_image
from raytrain_jobs.vision.task import ImageTask


class Predictor:
    """Call it with an image, or for rendering with a camera."""

    def __init__(self, trained: Trained) -> None:
        self._task, self._model = trained.task, trained.model()
        self.job: dict[str, Any] = trained.task.job.model_dump()
        """The resolved job, with the class names under `data.classes`."""

    @torch.no_grad()
    def __call__(self, source: Any) -> dict[str, Any]:
        """Takes a path, a URI, a Pillow image or a uint8 array [H, W, 3]; or an entry of a transforms file."""
        cpus = self._task.job.run.cpus
        with torch_threads(torch.get_num_threads() if cpus == "auto" else cpus):
            return self._predict(source)

    def _predict(self, source: Any) -> dict[str, Any]:
        if isinstance(self._task, CameraTask):
            if not isinstance(source, Mapping):
                raise InputError("A rendering run takes a camera: a dict with a transform_matrix and a camera_angle_x.")
            result = self._task.predict_camera(self._model, dict(source))
        elif isinstance(self._task, ImageTask):
            result = self._task.predict_image(self._model, _as_image(source).to(next(self._model.parameters()).device))
        else:
            raise InputError(f"The task {self._task.job.task} cannot predict; derive it from ImageTask.")
        return {
            name: value.cpu().numpy() if isinstance(value, torch.Tensor) else value for name, value in result.items()
        }


def _as_image(source: Any) -> torch.Tensor:
    if isinstance(source, str | os.PathLike):
        return read_image(data_path(source))
    if (
        isinstance(source, np.ndarray)
        and source.dtype == np.uint8
        and source.ndim > 1
        and source.shape[2:] in ((), (3,), (4,))
    ):
        source = Image.fromarray(source)
    if not isinstance(source, Image.Image):
        raise InputError("An image must be a path, a Pillow image, or a uint8 array [H, W] or [H, W, 3] in RGB.")
    return from_pillow(source)


@command
def load(run: str | os.PathLike[str], *overrides: str, weights: str = "best", refuse_code: bool = False) -> Predictor:
    """A predictor that needs neither Ray nor the training data.

    Args:
        run: A run folder, a search's folder or a weights file.
        overrides: `key=value` changes to how inference runs.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    return Predictor(read_trained(run, weights, overrides, refuse_code))
