"""The contract between a task and the loop. A task never mentions ranks, devices or precision."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobT
from raytrain_jobs.data.paths import Access, access_for, data_path
from raytrain_jobs.data.sample_cache import SampleCache
from raytrain_jobs.data.stored_scans import StoredScans
from raytrain_jobs.data.validation import checking
from raytrain_jobs.errors import InputError

T = TypeVar("T")
Batch = dict[str, Any]
"""Tensors, and lists or dicts of them, go to the device, but for what is under `meta`. A user's may be a tuple."""
Totals = dict[str, Tensor]
"""Sums and counts, which add up across samples and workers."""


def with_losses(values: Mapping[str, T], losses: Mapping[str, T]) -> dict[str, T]:
    """Both. A loss never replaces a value of the same name: it gets the suffix `_loss`."""
    joined = dict(values)
    for name, loss in losses.items():
        free = name
        while free in joined or (free != name and free in losses):
            free += "_loss"
        joined[free] = loss
    return joined


class DeviceSamples(ABC):
    """Training data that stays on a GPU. It gives the batches of its `Samples`, bit for bit."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The most that `fill` takes on the device. It reads no data."""

    @abstractmethod
    def fill(self, device: torch.device, threads: int, on_copied: Callable[[str], None]) -> None:
        """Reads all samples, and tells the name of each."""

    @abstractmethod
    def load(self, index: int) -> Batch:
        """In place of `Samples.load`: only the sample's random draws. It may run in a loader process."""

    @abstractmethod
    def gather(self, draws: Batch) -> Batch:
        """From collated draws to their batch, both on the device."""


@dataclass(frozen=True)
class Samples:
    """A split of the data: a name for each sample, and how to load the one at an index."""

    names: Sequence[str]
    load: Callable[[int], Batch]
    """Loads one sample. The global generators of torch, NumPy and Python are seeded for it."""
    cache: SampleCache | None = field(default=None, kw_only=True)
    """The one that `load` reads through, for the workers of a node to share."""
    on_device: DeviceSamples | None = field(default=None, kw_only=True)
    weights: Sequence[float] | None = field(default=None, kw_only=True)
    """For training: samples are drawn in proportion to these, with replacement, as by a WeightedRandomSampler."""
    classes: Callable[[], Iterable[Any] | None] | None = field(default=None, kw_only=True)
    """For `train.sample_weights: balanced`: a function that gives the class of each sample, or a list of them."""
    files: Callable[[int], Iterable[Path]] | None = field(default=None, kw_only=True)
    """Those that `load` reads for an index. Where they lie in a bucket, they are fetched ahead."""
    blocks: Sequence[int] | None = field(default=None, kw_only=True)
    """For `train.shuffle_blocks`: the sizes of the runs of samples that are stored together, in order."""


@dataclass
class StepResult:
    """What a forward pass gives: any `output` for `tally` and `preview`, and the scalar loss."""

    output: Any
    loss: Tensor | None
    """Only `evaluate` may give None, as a detector must that computes its loss in training mode alone."""
    loss_stats: dict[str, Tensor] = field(default_factory=dict)
    """Named scalars to log. The names are the same for every training batch."""
    image_stats: dict[str, Tensor] = field(default_factory=dict)
    """Named pictures, uint8 [3, H, W], for TensorBoard."""
    reg_loss: Tensor | None = None
    """Added to `loss` for the gradient, and logged apart."""

    def named_losses(self) -> dict[str, Tensor]:
        own = {name: part for name, part in (("loss", self.loss), ("reg_loss", self.reg_loss)) if part is not None}
        return with_losses(own, {name: part for name, part in self.loss_stats.items() if part is not own.get(name)})


@dataclass(frozen=True)
class MovedRows:
    """What `adapt` returns when it has replaced parameters by ones with other rows, for the optimiser to follow."""

    successors: Mapping[Tensor, Tensor]
    """From each old parameter to the new."""
    sources: Tensor
    """For each new row, the old one whose optimiser state it takes; -1 starts anew."""


@dataclass(frozen=True)
class Summary:
    metrics: dict[str, float]
    table: list[dict[str, Any]] = field(default_factory=list)
    """Details, such as a row a class."""
    warning: str | None = None
    """What to tell the user if these scores, at the end of a run, point to a mistake."""
    confusion: list[list[int]] | None = None
    """Counts by label and prediction, in the order of the table's rows."""


@dataclass(frozen=True)
class Headline:
    """The metric that picks the best weights and ranks a search's trials."""

    name: str
    higher_is_better: bool

    def beats(self, score: float, other: float | None) -> bool:
        return other is None or (score > other if self.higher_is_better else score < other)


Suggestions = dict[str, tuple[Any, str]]
"""For a new job file: a value and a comment, by dotted key."""


class TaskData(ABC, Generic[JobT]):
    """A task's data: it reads, validates and describes it, and loads samples. Making one reads nothing.

    What it caches must not depend on the keys that `resolved_job` fills in, since the resolved job's data shares it.
    """

    settled_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of the resolved job that `init` writes down."""

    def __init__(self, job: JobT) -> None:
        self.job = job

    @cached_property
    def _access(self) -> Access:
        return access_for(self.job)

    @cached_property
    def root(self) -> Path:
        """`data.root`, also where it is a URI."""
        root = data_path(self.job.data.root, self._access)
        if not root.is_dir():
            raise InputError(f"data.root is {root}, which is not a folder; point it at your data set.")
        return root

    def resolved_job(self) -> JobT:
        """Validates the data quickly, and returns a job with what this one leaves to it, such as the classes."""
        return self.job

    @abstractmethod
    def training_samples(self) -> Samples:
        """The training split, augmented."""

    @abstractmethod
    def scoring_samples(self, split: str) -> Samples:
        """A split as it is scored, one sample at a time."""

    @property
    def samples_per_micro_batch(self) -> int:
        return self.job.micro_batch_size

    def collate(self, samples: list[Batch]) -> Batch:
        return default_collate(samples)

    def label_checksums(self) -> dict[str, dict[str, int]]:
        """By split and sample name, where `resolved_job` has read the labels anyway."""
        return {}

    def check(self) -> None:
        """Looks for the faults that take longer to find than `resolved_job` may."""
        for samples in (self.scoring_samples("train"), self.scoring_samples("val")):
            for index, name in enumerate(samples.names):
                with checking(name):
                    samples.load(index)

    def statistics(self) -> list[dict[str, Any]]:
        """A table about the labels of a resolved job."""
        return []

    def draw_sample(self, sample: Batch) -> Tensor | None:
        """A picture, uint8 [3, H, W], of a training sample with its labels."""
        return None

    def suggest(self) -> Suggestions:
        """A recipe that suits the data and this machine."""
        return {}


class PreparesInput(ABC):
    """For a `TaskData` whose `init` also takes input that is no data set yet."""

    @abstractmethod
    def prepare(self, job_file: Path) -> Path | None:
        """Makes a data set of `data.root` beside the job file. None if that is one already."""


class Streams(ABC):
    """For a `TaskData` that, with `data.stream`, reads only a sample of its files unless it is told otherwise."""

    @property
    @abstractmethod
    def stored_scans(self) -> StoredScans | None:
        """None unless the data is streamed."""

    @abstractmethod
    def in_full(self) -> Self:
        """New data for the same job, which reads every file."""

    @abstractmethod
    def scan_parts(self) -> list[Any]:
        """The full scan in parts, which travel to other machines."""

    @abstractmethod
    def scan_part(self, part: Any) -> None:
        """Adds to `stored_scans`. It reports no fault: the full scan meets those files again."""


class ChoosesRecipe(ABC):
    """For a `TaskData` whose recipe depends on what resolving finds, such as the classes."""

    @abstractmethod
    def choose_recipe(self, given: Collection[str]) -> Suggestions:
        """Of a resolved job: changes to what `suggest` gave, which go with the dotted keys that the user has set."""


class TaskTraining(ABC, Generic[JobT]):
    """A task's training: its model, step and metrics. `model` is whatever `build_model` returns."""

    headline: ClassVar[Headline]
    pictures_every_scored_sample: ClassVar[bool] = False
    """Otherwise `eval` draws only the worst."""

    def __init__(self, job: JobT, data: Any) -> None:
        self.job, self.data = job, data

    @cached_property
    def own_loss(self) -> Callable[..., Any] | None:
        """For a job with a `loss.factory` key."""
        return self.job.call_factory("loss.factory") if self.job.loss.factory else None  # type: ignore[attr-defined]

    @abstractmethod
    def build_model(self, first_start: bool) -> nn.Module:
        """Unless `first_start`, other weights are about to be loaded: fetch none, and read no data.

        A norm layer whose parameters are frozen also keeps its statistics.
        """

    def transferable(self, model: Any, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        """Of the tensors of `model.init_from`, those that still hold where these job keys have changed."""
        return tensors

    def parameter_groups(self, model: Any) -> dict[str, Iterable[nn.Parameter]]:
        return {"all": model.parameters()}

    def adapt(self, model: Any, step: int) -> MovedRows | None:
        """May change the model before a step, from its weights and the step alone.

        It may freeze or unfreeze parameters.
        If it replaces some, the model's `load_state_dict` must accept their new shapes.
        """
        return None

    @abstractmethod
    def step(self, model: Any, batch: Batch) -> StepResult:
        """The forward pass and losses of one micro-batch."""

    def evaluate(self, model: Any, batch: Batch) -> StepResult:
        """The same for one scoring sample, without gradients."""
        return self.step(model, batch)

    @abstractmethod
    def tally(self, output: Any, batch: Batch) -> Totals:
        """What a training or scoring batch adds to the metrics."""

    @abstractmethod
    def summarise(self, totals: Totals) -> Summary:
        """The metrics, from the totals of any number of batches."""

    def score_sample(self, totals: Totals) -> dict[str, float]:
        """One sample's row of scores. It has the headline metric, if that is defined for the sample."""
        return self.summarise(totals).metrics

    def preview(self, output: Any, batch: Batch) -> Tensor | None:
        """A picture, uint8 [3, H, W], of a scoring sample's result."""
        return None


class ScoresInBatches(ABC):
    """For a `TaskTraining` whose model can take several scoring samples at once."""

    @abstractmethod
    def evaluate_together(self, model: Any, batches: list[Batch]) -> list[StepResult]:
        """What `evaluate` gives for each of these batches of one sample, up to rounding."""


class UsesTorchmetrics(ABC):
    """For a task whose validation is scored by torchmetrics. List it before `Task` among the base classes."""

    @abstractmethod
    def build_metrics(self) -> Mapping[str, Any]:
        """New metrics, by name. One that computes a dict gives that dict's names."""

    def metric_inputs(self, output: Any, batch: Any) -> tuple[Any, ...]:
        """The arguments of each metric's `update`, for one scoring sample."""
        if isinstance(batch, Mapping):
            raise InputError("The task's batches are dicts; add metric_inputs(output, batch), to pick the target.")
        return output, batch[-1]

    def tally(self, output: Any, batch: Any) -> Totals:
        return {}

    def summarise(self, totals: Totals) -> Summary:
        return Summary({})


@dataclass(frozen=True)
class TaskParts:
    """A job with its task's data and training: all that the loop needs."""

    job: Job
    data: TaskData
    training: TaskTraining
    keys_from_data: tuple[str, ...] = ()
    """The keys that resolving has filled in."""
    skipped: tuple[tuple[str, str], ...] = ()
    """The samples that resolving has left out, each with a fault."""

    def _with_job(self, job: Job) -> Self:
        """For a job that reads the same files. What has been read is not read again."""
        data = copy.copy(self.data)
        data.job = job
        return replace(self, job=job, data=data, training=type(self.training)(job, data))

    def resolved(self) -> Self:
        """New parts, for the resolved job. These stay as they are."""
        return self._with_job(self.data.resolved_job())

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """New parts, with these dotted keys changed. None of them may bear on which files are read."""
        return self._with_job(self.job.with_values(values))

    def rebuilt(self, job: Job) -> Self:
        """New parts for another resolved job. Unlike `with_values`, they share nothing with these."""
        data = type(self.data)(job)
        return replace(self, job=job, data=data, training=type(self.training)(job, data))

    def with_precision(self, precision: str) -> Self:
        return self._with_job(self.job.with_values({"train.precision": precision}))


def named_loss(result: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """What a user's own loss returns: a scalar, or named scalars with their total under `loss`."""
    parts = dict(result) if isinstance(result, dict) else {"loss": result}
    if "loss" not in parts or not all(isinstance(part, Tensor) and part.numel() == 1 for part in parts.values()):
        raise InputError("The function of loss.factory must return a scalar tensor, or a dict of them with a 'loss'.")
    return parts.pop("loss"), parts
