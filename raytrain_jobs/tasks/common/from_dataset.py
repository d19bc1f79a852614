"""`extend.DatasetTask`: a task from a torch Dataset, a module and a step."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field
from torch.utils.data import IterableDataset, Subset, default_collate

from raytrain_jobs.config.job import DataSection, Job, ModelSection
from raytrain_jobs.engine.sampling import same_draws
from raytrain_jobs.engine.task import Headline, Samples, UsesTorchmetrics
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.common.one_class import Task


class DatasetSection(DataSection):
    options: dict[str, Any] = Field(default_factory=dict)
    """Your own settings."""


class ModuleSection(ModelSection):
    options: dict[str, Any] = Field(default_factory=dict)
    """Your own settings."""


class DatasetJob(Job):
    data: DatasetSection
    model: ModuleSection = Field(default_factory=ModuleSection)


class DatasetTask(UsesTorchmetrics, Task[Any]):
    """The shortest way to write a task: give `dataset`, `build_model` and `step`."""

    job_type = DatasetJob
    headline = Headline("loss", higher_is_better=False)
    ragged: ClassVar[bool] = False
    """Whether each part of a batch is a list of the samples' own, as detectors take them, and not stacked."""

    @abstractmethod
    def dataset(self, split: str) -> Any:
        """A map-style Dataset for `train` or `val`, or another split that `eval` is asked for."""

    def sample_weights(self, dataset: Any) -> Sequence[float] | None:
        """What a WeightedRandomSampler would get for the training dataset."""
        return None

    def sample_classes(self, dataset: Any) -> Iterable[Any] | None:
        """For `train.sample_weights: balanced`. By default the dataset's `targets`, as torchvision's have."""
        if isinstance(dataset, Subset):
            whole = self.sample_classes(dataset.dataset)
            return None if whole is None else map(list(whole).__getitem__, dataset.indices)
        return getattr(dataset, "targets", None)

    def build_metrics(self) -> Mapping[str, Any]:
        return {}

    @cached_property
    def _samples_by_split(self) -> dict[str, Samples]:
        return {}

    def _samples(self, split: str) -> Samples:
        if split not in self._samples_by_split:
            with same_draws(0):  # not the job's seed, so that runs with other seeds are scored on the same split
                dataset = _checked(self.dataset(split), split)
                weights = self.sample_weights(dataset) if split == "train" else None
            names = [f"{split}-{index}" for index in range(len(dataset))]
            samples = Samples(names, dataset.__getitem__, weights=weights, classes=lambda: self.sample_classes(dataset))
            self._samples_by_split[split] = samples
        return self._samples_by_split[split]

    def training_samples(self) -> Samples:
        return self._samples("train")

    def scoring_samples(self, split: str) -> Samples:
        return self._samples(split)

    def collate(self, samples: list[Any]) -> Any:
        if not self.ragged:
            fix = "if they differ in size, set `ragged = True` in the task, or give it a `collate`"
            with explained((RuntimeError, TypeError), "The dataset's samples cannot be stacked into a batch", fix):
                return default_collate(samples)
        if isinstance(samples[0], Mapping):
            return {key: [sample[key] for sample in samples] for key in samples[0]}
        return [list(part) for part in zip(*samples, strict=True)] if isinstance(samples[0], list | tuple) else samples


def _checked(dataset: Any, split: str) -> Any:
    what = f"The task's dataset({split!r})"
    if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        fix = "return a Dataset with __len__ and __getitem__, so that a run can resume at any sample"
        raise InputError(f"{what} gives a {type(dataset).__name__}; {fix}.")
    if not len(dataset):
        raise InputError(f"{what} is empty; check data.root.")
    return dataset
