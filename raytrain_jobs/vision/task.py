"""Tasks whose input is an image."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from raytrain_jobs.config.loading import JobT
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.engine.task import Batch, Samples, Suggestions, Task
from raytrain_jobs.errors import InputError
from raytrain_jobs.vision.checks import check_pixels, image_sizes, warn_of_shared_files
from raytrain_jobs.vision.config import ImageJob
from raytrain_jobs.vision.splits import pick_split, settle_splits

ImageJobT = TypeVar("ImageJobT", bound=ImageJob)
_STARTER_STEPS = 2000
_SIZES_LOOKED_AT = 50


class ImageTask(Task[JobT]):
    """What `predict` and `load` need to run a task on image files."""

    table_file: ClassVar[str] = "predictions.csv"
    picture_files: ClassVar[tuple[str, ...]] = ()
    """Where the pictures of an image go, with {} for its name."""

    @abstractmethod
    def predict_image(self, model: Any, image: Tensor) -> dict[str, Any]:
        """From uint8 [3, H, W] on the model's device. Numbers and text in the result become a row of the table."""

    def draw_prediction(self, image: Tensor, result: dict[str, Any]) -> list[Any]:
        """A Pillow image for each of `picture_files`."""
        return []

    def draw_sample(self, sample: Batch) -> Tensor | None:
        return sample.get("image")


class BackboneTask(ImageTask[ImageJobT]):
    """What segmentation and counting share. Their records have a `name` and an `image`."""

    export_formats = ("onnx",)
    class_keys: ClassVar[tuple[str, ...]]
    """The job keys that say what the last layer's outputs mean."""
    layout: Any
    """The `format` and `splits` of the data."""

    @abstractmethod
    def load_record(self, record: Any) -> Batch: ...

    @abstractmethod
    def checksums_of(self, split: str) -> list[int]:
        """Of the labels of each record of train or val."""

    @abstractmethod
    def augment(self, sample: Batch) -> Batch:
        """Leaves `sample` as it is."""

    @abstractmethod
    def graph_outputs(self, maps: Tensor) -> dict[str, Tensor]:
        """The outputs of an exported graph, from the model's for a batch."""

    @abstractmethod
    def graph_metadata(self) -> dict[str, Any]: ...

    def resolve(self) -> None:
        for key, name in references(self.job.model_dump()).items():
            import_own(key, name, self.job.run.code)
        warn_of_shared_files(*([record.image for record in self.records(split)] for split in ("train", "val")))

    def label_checksums(self) -> dict[str, dict[str, int]]:
        return {
            split: dict(zip((r.name for r in self.records(split)), self.checksums_of(split), strict=True))
            for split in ("train", "val")
        }

    def export(self, model: nn.Module, format: str, out: Path) -> Iterator[Path]:
        from raytrain_jobs.vision.onnx import write_onnx  # its libraries are an extra

        yield write_onnx(self, model, out if out.suffix.lower() == ".onnx" else out / "model.onnx")

    @cached_property
    def splits(self) -> dict[str, list[Any]]:
        return settle_splits(self.layout.splits, self.job.data)

    def records(self, split: str) -> list[Any]:
        return pick_split(self.splits, split, self.job.data)

    def wants_pretrained(self, first_start: bool) -> bool:
        return first_start and self.job.model.pretrained and not self.job.model.init_from

    def training_samples(self) -> Samples:
        records = self.records("train")
        augment: Callable[[Batch], Batch] = self.augment
        load = self.remembered(lambda index: self.load_record(records[index]))
        if self.job.data.augment.factory:  # type: ignore[attr-defined]
            augment = _on_a_copy(self.job.call_factory("data.augment.factory"))
        return Samples([record.name for record in records], lambda index: augment(load(index)))

    def scoring_samples(self, split: str) -> Samples:
        records = self.records(split)
        return Samples([record.name for record in records], lambda index: self.load_record(records[index]))

    def parameter_groups(self, model: Any) -> dict[str, Iterable[nn.Parameter]]:
        return {name: getattr(model, name, model).parameters() for name in self.job.trained_groups()}

    def transferable(self, model: Any, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        dropped = ("cls.", "normalise.") if changed & set(self.class_keys) else ("normalise.",)
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}

    def check(self) -> None:
        check_pixels(self.job.data.root, {split: [r.image for r in records] for split, records in self.splits.items()})

    def suggest(self) -> Suggestions:
        splits = {split: records for split, records in self.layout.splits.items() if records}
        if not splits:
            raise InputError(f"{self.job.data.root} has no labelled image that can be used.")
        trained = "train" if "train" in splits else next(iter(splits))
        records = splits[trained]
        spread = records[:: max(1, len(records) // _SIZES_LOOKED_AT)]
        sides = sorted(min(size) for size in image_sizes(self.job.data.root, [r.image for r in spread]) if size)
        has_gpu = torch.cuda.is_available()
        crop = max(32, min(sides[len(sides) // 2] if sides else 0, 448 if has_gpu else 256) // 32 * 32)
        steps = max(_STARTER_STEPS, 10 * len(records) // 8)
        return {
            "data.format": (self.layout.format, ""),
            **({} if trained == "train" else {"data.train_on": (trained, "the data has no training split")}),
            "data.augment.crop": (crop, "side of the training crops"),
            "model.backbone": ("resnet18", "any timm model; its ImageNet weights are downloaded once"),
            "optimizer.name": ("adamw", ""),
            "optimizer.lr": (0.001, ""),
            "train.steps": (steps, ""),
            "train.batch_size": (8, "over all workers; each needs a micro-batch of 4"),
            "train.validate_every": (steps // 10, ""),
        }


def _on_a_copy(augment: Callable[[Batch], Batch]) -> Callable[[Batch], Batch]:
    return lambda sample: augment({name: value.clone() for name, value in sample.items()})
