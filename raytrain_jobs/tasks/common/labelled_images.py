"""What segmentation and counting share: data that is a list of labelled images, and a model on a timm backbone."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from raytrain_jobs.config.image_job import ImageJob
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.data.bands import read_input, resolve_bands
from raytrain_jobs.data.images import Header
from raytrain_jobs.data.inventory import NamesItsFiles
from raytrain_jobs.data.sample_cache import SampleCache
from raytrain_jobs.data.scan import check_pixels, image_headers, image_sizes, sample_key, warn_of_shared_files
from raytrain_jobs.data.skipping import faulty_samples, sparing_samples
from raytrain_jobs.data.splits import Layout, NamedImage, page_of, pick_split, settle_splits
from raytrain_jobs.data.validation import checking
from raytrain_jobs.engine.task import Batch, Samples, ScoresInBatches, StepResult, Suggestions, TaskData, TaskTraining
from raytrain_jobs.errors import InputError
from raytrain_jobs.models.backbones import check_backbone
from raytrain_jobs.models.blocks import ParametersByBlock

ImageJobT = TypeVar("ImageJobT", bound=ImageJob)
RecordT = TypeVar("RecordT", bound=NamedImage)
_STARTER_STEPS = 2000
_SIZES_LOOKED_AT = 50


class LabelledImageData(TaskData[ImageJobT], NamesItsFiles, Generic[ImageJobT, RecordT]):
    """Its records, of the type RecordT, have a `name` and an `image`."""

    choosing_keys = "data.format, data.images and data.labels"
    settled_keys: ClassVar[tuple[str, ...]] = ("data.channels", "data.scaling", "data.pages", "data.keep_together")

    @abstractmethod
    def read_layout(self) -> Layout[RecordT]:
        """The data as its format gives it."""

    @abstractmethod
    def load_record(self, record: RecordT) -> Batch:
        """The whole image, from `read_pixels`, under `image`, and its labels."""

    @abstractmethod
    def checksums_of(self, split: str) -> list[int]:
        """Of the labels of each record of train or val."""

    @abstractmethod
    def augment(self, sample: Batch) -> Batch:
        """Leaves `sample` as it is."""

    @abstractmethod
    def training_classes(self) -> list[list[Any]] | None:
        """Those that each training record has, where the labels have classes."""

    @cached_property
    def layout(self) -> Layout[RecordT]:
        with sparing_samples(self.job.data.skip_faulty is not False):
            return self.read_layout()

    @cached_property
    def _skipped(self) -> list[str]:
        if (given := self.job.data.skip_faulty) is not True:
            return given or []
        return faulty_samples(self.root, type(self)(self.job.with_values({"data.skip_faulty": False}))._examine)

    def _examine(self) -> dict[str, list[object]]:
        records = [record for records in self.layout.splits.values() for record in records]
        with checking(self.root):
            self.job = self.resolved_job()
        self.check()
        return {self._skip_name(one): [sample_key(one.image, page_of(one)), *self.files_of(one)] for one in records}

    def _skip_name(self, record: RecordT) -> str:
        """Unlike its name, this differs between splits."""
        return sample_key(record.image, page_of(record)).removeprefix(f"{self.root}/")

    def files_of(self, record: RecordT) -> list[Path]:
        return [record.image]

    @cached_property
    def _settled(self) -> tuple[dict[str, list[RecordT]], list[str]]:
        layout, skipped = self.layout, set(self._skipped)
        if skipped:
            kept = {split: [r for r in of if self._skip_name(r) not in skipped] for split, of in layout.splits.items()}
            layout = replace(layout, splits=kept)
        return settle_splits(layout, self.job.data)

    @property
    def splits(self) -> dict[str, list[RecordT]]:
        return self._settled[0]

    def records(self, split: str) -> list[RecordT]:
        return pick_split(self.splits, split, self.job.data)

    @cached_property
    def headers(self) -> list[Header | None]:
        """Of the images of train, and then of val."""
        return image_headers(self.job.data.root, [r.image for r in self.records("train") + self.records("val")])

    def read_pixels(self, record: RecordT) -> Tensor:
        return read_input(record.image, page_of(record), self.job.data)

    def resolved_job(self) -> ImageJobT:
        """Returns a copy, for a subclass to fill in."""
        for key, name in references(self.job.model_dump()).items():
            import_own(key, name, self.job.run.code)
        job, train, val = self.job.model_copy(deep=True), self.records("train"), self.records("val")
        warn_of_shared_files(*([r.image for r in records if page_of(r) in (None, 0)] for records in (train, val)))
        resolve_bands(job.data, [(r.image, page_of(r)) for r in train + val], self.headers, len(train))
        if job.data.skip_faulty is True:
            job.data.skip_faulty = self._skipped
        if job.data.keep_together == "auto" and job.data.reading > 1:
            job.data.keep_together = cast(Any, self._settled[1])
        return job

    def files_used(self) -> dict[str, Iterable[Path]]:
        splits = self.layout.splits
        labels = {file for records in splits.values() for record in records for file in self.files_of(record)[1:]}
        images = {f"{split} images": [record.image for record in records] for split, records in splits.items()}
        return {**images, "labels": [*labels, *self.layout.sources]}

    def training_samples(self) -> Samples:
        records = self.records("train")
        augment: Callable[[Batch], Batch] = self.augment
        load = SampleCache(lambda index: self.load_record(records[index]), self.job.run.cache_mb)
        if self.job.data.augment.factory:  # type: ignore[attr-defined]
            augment = _on_a_copy(self.job.call_factory("data.augment.factory"))
        names = [record.name for record in records]
        return Samples(names, lambda index: augment(load(index)), cache=load, classes=self.training_classes)

    def scoring_samples(self, split: str) -> Samples:
        records = self.records(split)
        return Samples([record.name for record in records], lambda index: self.load_record(records[index]))

    def label_checksums(self) -> dict[str, dict[str, int]]:
        names = {split: [record.name for record in self.records(split)] for split in ("train", "val")}
        return {split: dict(zip(names[split], self.checksums_of(split), strict=True)) for split in names}

    def check(self) -> None:
        images = {split: [r.image for r in of if page_of(r) in (None, 0)] for split, of in self.splits.items()}
        check_pixels(self.job.data.root, images, is_scaled=self.job.data.scaling not in (None, "auto"))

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


class BackboneTraining(TaskTraining[ImageJobT], ScoresInBatches):
    """Its model has the parts `body`, `head` and `cls`, and normalises images itself."""

    class_keys: ClassVar[tuple[str, ...]]
    """The job keys that say what the last layer's outputs mean."""

    def __init__(self, job: ImageJobT, data: LabelledImageData) -> None:
        super().__init__(job, data)
        check_backbone(job.model)

    @abstractmethod
    def infer(self, model: nn.Module, images: Tensor) -> Tensor:
        """The model's outputs for whole images, [B, C, H, W]."""

    @abstractmethod
    def scored(self, outputs: Tensor, batch: Batch) -> StepResult:
        """The losses of a batch's outputs."""

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        return self.scored(model(batch["image"]), batch)

    def evaluate(self, model: nn.Module, batch: Batch) -> StepResult:
        return self.scored(self.infer(model, batch["image"]), batch)

    @property
    def most_scored_pixels(self) -> float:
        """In one forward pass. Without gradients, twice a training micro-batch takes about as much memory."""
        return 2 * self.job.micro_batch_size * self.job.data.augment.crop**2  # type: ignore[attr-defined]

    def evaluate_together(self, model: nn.Module, batches: list[Batch]) -> list[StepResult]:
        """Only images of one size go together, since padding would change their scores."""
        by_size, results = defaultdict(list), dict[int, StepResult]()
        for place, batch in enumerate(batches):
            by_size[batch["image"].shape[-2:]].append(place)
        for (height, width), places in by_size.items():
            count = max(1, int(self.most_scored_pixels // (height * width)))
            for together in (places[start : start + count] for start in range(0, len(places), count)):
                outputs = self.infer(model, torch.cat([batches[place]["image"] for place in together])).split(1)
                results |= {place: self.scored(outputs[row], batches[place]) for row, place in enumerate(together)}
                del outputs  # a large image's logits must go before the next one's come
        return [results[place] for place in range(len(batches))]

    def wants_pretrained(self, first_start: bool) -> bool:
        return first_start and self.job.model.pretrained and not self.job.model.init_from

    def parameter_groups(self, model: nn.Module) -> dict[str, Iterable[nn.Parameter]]:
        groups = {name: getattr(model, name, model).parameters() for name in self.job.trained_groups()}
        return groups | (
            {"body": ParametersByBlock(model.get_submodule("body"))} if self.job.optimizer.layer_decay else {}
        )

    def transferable(self, model: nn.Module, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        dropped = ("cls.", "normalise.") if changed & set(self.class_keys) else ("normalise.",)
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}
