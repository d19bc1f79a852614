"""The third part of a task, its predictor: what `predict`, `export` and `load` ask of trained weights."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain_jobs.config.loading import JobT
from raytrain_jobs.data.images import from_pillow, read_image
from raytrain_jobs.data.paths import data_path
from raytrain_jobs.engine.kernels import tf32
from raytrain_jobs.engine.sampling import restored_generators
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import local_device
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import Predicted, Rows, signed
from raytrain_jobs.inference.regions import Regions
from raytrain_jobs.inference.tables import Table

_BANDS = ((), (3,), (4,))  # of a grey, RGB or RGBA array
OVERLAYS = "overlays/"


class Entry(NamedTuple):
    """An image to predict."""

    name: str
    """Of its outputs."""
    file: str
    """Its path below the input."""
    page: int | None = None
    geotiff: str | None = None
    """For a TIFF, a name that is free for its georeferenced output."""

    @property
    def image(self) -> str:
        """As tables name it."""
        return self.file if self.page is None else f"{self.file}#{self.page}"


@dataclass(frozen=True)
class Wanted:
    """The options of `predict` that choose an image's outputs."""

    overlays: bool = True
    probabilities: bool = False
    points: bool = False
    polygons: str | None = None
    regions: Regions | None = None


@dataclass(frozen=True)
class PredictRequest:
    """The arguments of `predict` for input other than images, checked against the predictor's `options`."""

    source: Path | None
    out: Path
    with_progress: Callable[..., Iterable[Any]]
    """Passes on items, showing what is being done, and perhaps their total."""
    orbit: bool = False
    fly_through: bool = False
    seconds: float | None = None
    width: int | None = None


class Predictor(ABC, Generic[JobT]):
    """It needs neither Ray nor, unless an export says so, the training data."""

    options: ClassVar[tuple[str, ...]] = ()
    """The options of `predict`, such as `orbit` or `workers`, that it may be given."""
    export_formats: tuple[str, ...] = ()

    def __init__(self, task: TaskParts, tensors: dict[str, Tensor]) -> None:
        self.task, self.job, self._tensors = task, cast(JobT, task.job), tensors

    @cached_property
    def model(self) -> Any:
        """What the task's `build_model` returns, on `run.gpu`'s device, in eval mode and with the weights."""
        model, self._tensors = restore_model(self.task, self._tensors), {}
        return model

    @abstractmethod
    def predict_one(self, source: object) -> dict[str, Any]:
        """For `load`: from one input to named results."""

    def predict_files(self, request: PredictRequest) -> list[Path]:
        """For one that is no `ImagePredictor`. Returns the files that it wrote."""
        raise NotImplementedError

    def export(self, format: str, out: Path) -> Iterable[Path]:
        """`format` is one of `export_formats`. It yields each file once that is written."""
        raise NotImplementedError


class HasViewer(ABC):
    """For a `Predictor` that `view` can show."""

    model: Any

    @abstractmethod
    def open_viewer(self, host: str, port: int) -> Any:
        """A running server. It has a `port`, `show(model, status)`, `close()` and `refresh()`, true if it drew."""


def restore_model(task: TaskParts, tensors: dict[str, Tensor]) -> nn.Module:
    """The model with these weights, on this machine's device, in eval mode."""
    device = local_device(task.job.run.gpu)
    with restored_generators(device):
        model = task.training.build_model(first_start=False)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"The weights do not fit the model; restore the code that trained them. {error}") from error
    return model.to(device).requires_grad_(False).eval()


class ImagePredictor(Predictor[JobT]):
    """For a task whose input is an image. It needs only `predict_batch`; `batch_prediction.py` does the rest."""

    options: ClassVar[tuple[str, ...]] = ("workers", "no_overlays", "fresh")
    table_file = "predictions.csv"
    picture_files: tuple[str, ...] = ()
    """Where the pictures of an image go, with {} for its name."""
    is_thread_safe = False
    """If not, as a user's code may be, each image is read, predicted and drawn before the next."""

    @abstractmethod
    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        """[B, C, H, W] on the model's device, to a result each. Its numbers and text make the table's row."""

    def predict_wanted(self, images: Tensor, wanted: Wanted) -> list[dict[str, Any]]:
        """As `predict_batch`, perhaps without what these outputs do not need."""
        return self.predict_batch(images)

    def draw(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        """A picture for each of `picture_files`."""
        return []

    def draw_overlay(self, image: Tensor, result: dict[str, Any]) -> Image.Image | None:
        """A frame of the video that a video gets."""
        return next(iter(self.draw(image, result)), None)

    def tables(self, wanted: Wanted, is_video: bool) -> list[Table]:
        """All that it can write, wanted or not."""
        return [Table(self.table_file)]

    def rows(self, result: dict[str, Any], size: tuple[int, ...], wanted: Wanted) -> Rows:
        """Of an image or a frame of this height and width."""
        row = {key: value for key, value in result.items() if isinstance(value, int | float | str)}
        return {self.table_file: [row]} if row else {}

    def notices(self, rows: Rows) -> list[str]:
        """What to tell the user about them."""
        return []

    def file_names(self, name: str, wanted: Wanted) -> list[str]:
        """Those that must be free."""
        return [one.format(name) for one in self.picture_files if wanted.overlays or not one.startswith(OVERLAYS)]

    def outputs(self, entry: Entry, path: Path, image: Tensor, result: dict[str, Any], wanted: Wanted) -> Predicted:
        names, kept = [one.format(entry.name) for one in self.picture_files], self.file_names(entry.name, wanted)
        pictures = zip(names, self.draw(image, result), strict=True)
        files = {name: signed(picture) for name, picture in pictures if name in kept}
        return Predicted(entry.name, entry.image, files, self.rows(result, image.shape[-2:], wanted), names)

    def predict_one(self, source: object) -> dict[str, Any]:
        return self.predict_images([self.as_image(source)])[0]

    def predict_images(self, images: list[Tensor], wanted: Wanted | None = None) -> list[dict[str, Any]]:
        """They have one shape."""
        device = next(self.model.parameters()).device  # a user's `build_model` may need gradients
        batch = images[0][None] if len(images) == 1 else _stacked(images)
        with torch.no_grad(), tf32(device, allowed=False):  # here, so that it holds on Ray's workers too
            return self.predict_wanted(batch.to(device), wanted) if wanted else self.predict_batch(batch.to(device))

    def as_image(self, source: object) -> Tensor:
        if isinstance(source, str | os.PathLike):
            return self.read(data_path(source), None)
        if (
            isinstance(source, np.ndarray)
            and source.dtype == np.uint8
            and source.ndim > 1
            and source.shape[2:] in _BANDS
        ):
            source = Image.fromarray(source)
        if not isinstance(source, Image.Image):
            raise InputError("An image must be a path, a Pillow image, or a uint8 array [H, W] or [H, W, 3] in RGB.")
        return from_pillow(source)

    def read(self, path: Path, page: int | None) -> Tensor:
        return read_image(path)

    def slices(self, path: Path) -> list[int | None]:
        """The pages of a file that are predicted one by one."""
        return [None]


def _stacked(images: list[Tensor]) -> Tensor:
    """Channels last, as decoders give them."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
