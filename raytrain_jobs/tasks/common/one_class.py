"""`extend.Task` and `extend.ImageTask`: a task's data, training and predictor as one class.

Users' subclasses have attributes of their own, so these classes take no further names.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, cast

from PIL import Image
from torch import Tensor

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobT
from raytrain_jobs.data.sample_cache import SampleCache
from raytrain_jobs.engine.task import Batch, TaskData, TaskParts, TaskTraining
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.predictor import ImagePredictor, Wanted
from raytrain_jobs.inference.tables import Table

T = TypeVar("T")


class Task(TaskData[JobT], TaskTraining[JobT]):
    """The short way to write a task. It never mentions ranks, devices or precision."""

    job_type: ClassVar[type[Job]] = Job
    export_formats: ClassVar[tuple[str, ...]] = ()

    def resolve(self) -> None:
        """Checks the data quickly, and writes into `self.job` what it leaves to the data, such as the classes."""

    def remembered(self, load: Callable[[int], T]) -> Callable[[int], T]:
        """Keeps what `load` returns, within `run.cache_mb`."""
        return SampleCache(load, self.job.run.cache_mb)

    def export(self, model: Any, format: str, out: Path) -> Iterable[Path]:
        """`format` is one of `export_formats`."""
        raise NotImplementedError


class ImageTask(Task[JobT]):
    """What `predict` and `load` need to run a task on image files."""

    table_file: ClassVar[str] = "predictions.csv"
    picture_files: ClassVar[tuple[str, ...]] = ()
    """Where the pictures of an image go, with {} for its name."""

    @abstractmethod
    def predict_image(self, model: Any, image: Tensor) -> dict[str, Any]:
        """From uint8 [3, H, W] on the model's device. Numbers and text in the result become a row of the table."""

    def draw_prediction(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        """A Pillow image for each of `picture_files`."""
        return []

    def draw_sample(self, sample: Batch) -> Tensor | None:
        return sample.get("image")


class OneClassParts(TaskParts):
    """One object is both parts. It may hold state and its own job, which `resolve` changes; the loop gets a copy."""

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.job.model_copy(deep=True), task, task)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        task = copy.copy(cast(Task, self.data))
        task.job = task.job.with_values(values)
        return self.of(task)

    def rebuilt(self, job: Job) -> Self:
        return self.of(cast(Task, type(self.data)(job))).resolved()  # for the attributes that `resolve` sets

    def with_precision(self, precision: str) -> Self:
        self.data.job.train.precision = precision
        return replace(self, job=self.data.job.model_copy(deep=True))

    def resolved(self) -> Self:
        (task := cast(Task, self.data)).resolve()
        return self.of(task)


class OneClassPredictor(ImagePredictor):
    """Asks an `ImageTask`, one image at a time. A plain `Task` can only be exported."""

    def __init__(self, task: TaskParts, tensors: dict[str, Tensor]) -> None:
        super().__init__(task, tensors)
        self._own = own = cast(ImageTask, task.training)
        self.export_formats = own.export_formats
        if isinstance(own, ImageTask):
            self.table_file, self.picture_files = own.table_file, own.picture_files

    def _require_image_task(self) -> None:
        if not isinstance(self._own, ImageTask):
            raise InputError(f"The task {self.job.task} cannot predict; derive it from ImageTask.")

    def tables(self, wanted: Wanted, is_video: bool) -> list[Table]:
        self._require_image_task()  # before Ray starts
        return super().tables(wanted, is_video)

    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        self._require_image_task()
        return [self._own.predict_image(self.model, image) for image in images]

    def draw(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        return self._own.draw_prediction(image, result)

    def export(self, format: str, out: Path) -> Iterable[Path]:
        return self._own.export(self.model, format, out)
