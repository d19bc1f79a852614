"""The third part of a task, its predictor: what `predict`, `export` and `load` ask of trained weights."""

import io
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from raytrain_jobs.config.loading import JobT
from raytrain_jobs.data.images import from_pillow, read_image
from raytrain_jobs.data.listing import find_images, stem_below
from raytrain_jobs.data.paths import data_path
from raytrain_jobs.engine.kernels import tf32
from raytrain_jobs.engine.sampling import restored_generators
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import local_device
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import (
    POINTS_FILE,
    PointsTable,
    Predicted,
    is_prediction,
    refuse_to_overwrite,
    signed,
    write_predictions,
)

_BANDS = ((), (3,), (4,))  # of a grey, RGB or RGBA array
Entry = tuple[str, tuple[str, int | None]]
"""An output's name, with its image's path below the input and its page if that is a slice."""


@dataclass(frozen=True)
class PredictRequest:
    """The arguments of `predict`, checked against the predictor's `options`."""

    source: Path | None
    out: Path
    orbit: bool
    probabilities: bool
    on_workers: Callable[[list[Entry]], Iterable[Predicted]] | None
    """With --workers: it maps `ImagePredictor.predict_file` over a cluster."""
    with_progress: Callable[..., Iterable[Any]]
    """Passes on items, showing what is being done, and perhaps their total."""
    points: bool = False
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

    @abstractmethod
    def predict_files(self, request: PredictRequest) -> tuple[list[Path], list[str]]:
        """Returns the files that it wrote, and the inputs that could not be read."""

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
    """For a task whose input is an image. It needs only `predict_batch`."""

    options: ClassVar[tuple[str, ...]] = ("workers",)
    table_file = "predictions.csv"
    picture_files: tuple[str, ...] = ()
    """Where the pictures of an image go, with {} for its name."""

    @abstractmethod
    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        """[B, C, H, W] on the model's device, to a result each. Its numbers and text make the table's row."""

    def draw(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        """A picture for each of `picture_files`."""
        return []

    def table_row(self, result: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in result.items() if isinstance(value, int | float | str)}

    @property
    def point_columns(self) -> tuple[str, ...]:
        """Those of `point_rows`, for a predictor that has the option `points`."""
        return ("x", "y")

    def point_rows(self, result: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"x": round(x, 2), "y": round(y, 2)} for x, y in result["points"].tolist()]

    def predict_one(self, source: object) -> dict[str, Any]:
        return self._predict(self._as_image(source))

    def _as_image(self, source: object) -> Tensor:
        if isinstance(source, str | os.PathLike):
            return self._read(data_path(source), None)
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

    def _read(self, path: Path, page: int | None) -> Tensor:
        return read_image(path)

    def _slices(self, path: Path) -> list[int | None]:
        """The pages of a file that are predicted one by one."""
        return [None]

    def _predict(self, image: Tensor) -> dict[str, Any]:
        device = next(self.model.parameters()).device  # a user's `build_model` may need gradients
        with torch.no_grad(), tf32(device, allowed=False):  # here, so that it holds on Ray's workers too
            return self.predict_batch(image[None].to(device))[0]

    def predict_files(self, request: PredictRequest) -> tuple[list[Path], list[str]]:
        source, out = cast(Path, request.source), request.out
        images = {
            name if page is None else f"{name}/{page:04d}": (file, page)
            for name, file in _images_to_predict(source, out).items()
            for page in self._slices(source if source.is_file() else source / file)
        }
        self._refuse_other_files(images, request)
        here = partial(self.predict_file, source, request.probabilities, request.points)
        results = request.on_workers(list(images.items())) if request.on_workers else map(here, images.items())
        points = PointsTable(out / POINTS_FILE, self.point_columns, request.points) if self._has_points else None
        shown = request.with_progress(results, "Predicting", total=len(images))
        return write_predictions(shown, out, self.table_file, points)

    @property
    def _has_points(self) -> bool:
        return "points" in self.options

    def predict_file(self, source: Path, with_probabilities: bool, with_points: bool, entry: Entry) -> Predicted:
        """It writes nothing."""
        name, (file, page) = entry
        path, file = source if source.is_file() else source / file, file if page is None else f"{file}#{page}"
        try:
            image = self._read(path, page)
        except InputError as error:
            return Predicted(name, file, error=str(error))
        result = self._predict(image)
        if self._has_points and not with_points:
            del result["points"]  # so that they are not drawn
        pictures = zip(self.picture_files, self.draw(image, result), strict=True)
        files = {pattern.format(name): signed(picture) for pattern, picture in pictures}
        if with_probabilities:
            np.save(content := io.BytesIO(), result["probabilities"].half().cpu().numpy())
            files[f"probabilities/{name}.npy"] = content.getvalue()
        points = self.point_rows(result) if with_points else []
        return Predicted(name, file, files, self.table_row(result), points=points)

    def _refuse_other_files(self, images: Collection[str], request: PredictRequest) -> None:
        out, targets = request.out, Counter(pattern.format(name) for name in images for pattern in self.picture_files)
        for name in (name for name, count in targets.items() if count > 1):
            raise InputError(f"Two predictions would both be {name}; rename the input's folder of that name.")
        refuse_to_overwrite(out / name for name in (*targets, self.table_file, *[POINTS_FILE] * request.points))
        for name in images if request.probabilities else ():
            if (path := out / f"probabilities/{name}.npy").exists() and not (out / f"{name}.png").exists():
                raise InputError(f"{path} exists and is not an earlier prediction; choose another --out.")


def _images_to_predict(source: Path, out: Path) -> dict[str, str]:
    """Paths below `source`, by the name of their output. Sub-folders stay apart, and earlier output is left out."""
    if source.is_file():
        return {source.stem: source.name}
    out = out.resolve()
    paths = [path for path in find_images(source) if not (path.resolve().is_relative_to(out) and is_prediction(path))]
    if not paths:
        raise InputError(f"{source} holds no images; give an image, or a folder of PNG or JPEG files.")
    uses = Counter(stem_below(path, source).casefold() for path in paths)
    below = {path.relative_to(source).as_posix(): stem_below(path, source) for path in paths}
    return {name if uses[stem.casefold()] > 1 else stem: name for name, stem in below.items()}
