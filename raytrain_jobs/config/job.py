"""The job's schema: the sections that all tasks share. A task subclasses Job to add `data`, `model` and `loss`."""

import math
import os
import re
from collections.abc import Mapping
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import AfterValidator, Field, model_validator

from raytrain_jobs.config.own_code import import_own
from raytrain_jobs.config.section import (
    Auto,
    Count,
    CountRange,
    Duration,
    Fraction,
    NonNegative,
    Positive,
    Range,
    Section,
    Text,
    Whole,
    check_range,
    key_error,
)

_BelowOne = Annotated[float, Field(ge=0, lt=1)]
_Values = Annotated[list[Any], Field(min_length=1)]
_LABEL = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_OWN_KEY_OF_RESOURCE = {
    "cpu": "cpus",
    "gpu": "gpu_share",
    "memory": "memory_mb",
    "accelerator_type": "accelerator_type",
}
PLACEMENT_KEYS = ("gpu_share", "accelerator_type", "memory_mb", "resources", "label_selector", "placement_strategy")
"""Those under `run` that only Ray workers can follow."""


class _Optimizer(Section):
    lr: Positive = 0.001
    """The learning rate, before the schedule."""
    group_lr: dict[str, Positive] = Field(default_factory=dict)
    """Rates of single parameter groups, by name. They follow the schedule in proportion."""
    weight_decay: NonNegative = 0.0
    """Applies to every parameter by default; decoupled in AdamW only."""
    decay_norms_and_biases: bool = True
    """Whether weight decay also applies to the parameters with a single axis, as those of norms and biases are."""
    layer_decay: Fraction | None = None
    """Layer-wise rate decay: each block of a backbone learns at this share of the next one's rate."""

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if not self.weight_decay:
            self.refuse_unused("decay_norms_and_biases", because="while optimizer.weight_decay is 0")
        return self


class Sgd(_Optimizer):
    name: Literal["sgd"]
    momentum: _BelowOne = 0.9
    """The share of the previous update that is kept."""
    nesterov: bool = True
    """Use Nesterov's form of momentum."""


class Adam(_Optimizer):
    name: Literal["adam", "adamw", "radam"]
    betas: Annotated[list[_BelowOne], Field(min_length=2, max_length=2)] = Field(default=[0.9, 0.999])
    """Decay of the first and second moments."""
    eps: Positive = 1e-8
    """Added to the denominator."""


class _Schedule(Section):
    unit: Literal["step", "epoch"] = "step"
    """What the schedule's lengths count, and how often the rate changes."""
    warmup: Whole = 0
    """Length of the linear warm-up."""
    warmup_lr: NonNegative = 0.0
    """The rate at which the warm-up starts."""

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        if self.warmup == 0:
            self.refuse_unused("warmup_lr", because="without schedule.warmup")
        elif self.unit == "epoch" and not self.warmup_lr:
            raise key_error("warmup_lr", "is 0, at which the whole first epoch would learn nothing; set a small rate")
        return self


class _ToFloor(_Schedule):
    min_lr: NonNegative = 0.0
    """The rate at the end of the decay."""


class _ByFactor(_Schedule):
    gamma: Positive = 0.1
    """The factor of each decay."""


class Constant(_Schedule):
    name: Literal["constant"]


class Poly(_ToFloor):
    name: Literal["poly"]
    power: Positive = 0.9
    """The exponent of the share of the run that is left."""


class Cosine(_ToFloor):
    name: Literal["cosine"]


class CosineRestarts(_ToFloor):
    name: Literal["cosine_restarts"]
    period: Count = 5
    """Length of the first cycle."""
    period_factor: Count = 2
    """Each cycle is this many times as long as the one before."""


class Step(_ByFactor):
    name: Literal["step"]
    every: Count = 5000
    """Time between decays."""


class MultiStep(_ByFactor):
    name: Literal["multi_step"]
    milestones: Annotated[list[Count], Field(min_length=1)]
    """Times of the decays, from the start of the run."""


class Exponential(_ByFactor):
    name: Literal["exponential"]
    every: Count | None = None
    """The time over which the rate falls smoothly by `gamma`; by default the whole run."""


OptimizerSection = Annotated[Sgd | Adam, Field(discriminator="name")]
_Schedules = Constant | Poly | Cosine | CosineRestarts | Step | MultiStep | Exponential
ScheduleSection = Annotated[_Schedules, Field(discriminator="name")]


class Dimension(Section):
    uniform: Annotated[list[float], AfterValidator(check_range)] | None = None
    """[lowest, highest]"""
    log_uniform: Range | None = None
    """[lowest, highest], drawn evenly in the logarithm."""
    integer: Annotated[list[int], AfterValidator(check_range)] | None = None
    """[lowest, highest], both included."""
    choice: _Values | None = None
    """Values to draw from."""
    grid: _Values | None = None
    """Values that are each tried, in every combination with the other grids."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError(f"exactly one of {', '.join(type(self).model_fields)}, as in {{choice: [1, 2]}}")
        return self

    @property
    def kind(self) -> str:
        return next(name for name in type(self).model_fields if getattr(self, name) is not None)

    @property
    def values(self) -> list[Any]:
        return getattr(self, self.kind)


class TuneSection(Section):
    space: dict[str, Dimension] = Field(default_factory=dict)
    """Dotted job keys, each with one of `uniform`, `log_uniform`, `integer`, `choice` and `grid`."""
    trials: Count | None = None
    """How many, with the job as written. By default one more than a grid has points, and at least 12 with draws."""
    time_budget: Duration | None = None
    """Stop the search after this long, over all its starts."""
    concurrency: Count | None = None
    """The most trials at once; by default as many as the cluster holds."""
    metric: Text | None = None
    """A validation metric; by default the task's headline."""
    mode: Literal["min", "max"] | None = None
    """Which end of the metric is better; by default the headline's."""
    search: Literal["random", "optuna"] = "random"
    """What proposes the values. Grids need `random`."""
    scheduler: Literal["asha", "median"] | None = "asha"
    """What stops poor trials early; none runs each to its end."""
    grace: Count = 1
    """The first validation at which a trial may be stopped."""
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    """ASHA keeps one trial in this many, and looks again after this many times as many validations."""

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        if self.scheduler != "asha":
            unused = ["reduction_factor"] + ([] if self.scheduler else ["grace"])
            self.refuse_unused(*unused, because=f"when tune.scheduler is {self.scheduler or 'none'}")
        for key, dimension in self.space.items():
            if key.partition(".")[0] in ("name", "task", "run", "tune") or not all(key.split(".")):
                raise key_error(f"space.{key}", "cannot be searched; name a key that changes what the job learns")
            if dimension.grid and self.search == "optuna":
                raise key_error(f"space.{key}", "is a grid, which Optuna does not take; use choice")
        return self


def is_passed_over(name: str) -> bool:
    """Whether a file or folder of this name is left out of the data, unless `data.also_read` has it."""
    return name.startswith(".") or name.lower() in ("__macosx", "@eadir", "thumbs", "thumbnails", "_thumbs")


class DataSection(Section):
    root: Text
    """The data set's folder, or an s3:// or gs:// URI."""
    also_read: list[Text] = Field(default_factory=list)
    """Names of hidden or thumbnail folders to read all the same, such as a class called `thumbs`."""

    @model_validator(mode="after")
    def _check_also_read(self) -> Self:
        for name in self.also_read:
            if "/" in name or not is_passed_over(name):
                raise key_error("also_read", f"has {name!r}; give only the names of folders that are passed over")
        return self


class ReadingSection(Section):
    """The keys of `data` that all built-in tasks have."""

    reading: Literal[1, 2] = 2
    """1 reads the data as releases before 0.3 did, mistakes included. Their runs and searches set it by themselves."""
    skip_faulty: bool | list[Text] = False
    """Train without the samples that have a fault, up to a tenth of all. A run stores their names here."""


class ModelSection(Section):
    init_from: Text | None = None
    """For fine-tuning: a run folder, a weights file or a PyTorch state dict to start from."""


class FactorySection(Section):
    """A section whose built-in part the user's own function can replace."""

    factory: Text | None = None
    """`module:function` that makes your own instead: see [extending](extending.md)."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Settings for that function."""

    def own_keys(self) -> list[str]:
        return [key for key in type(self).model_fields if key not in FactorySection.model_fields]

    def check_factory(self, *replaced: str) -> None:
        if self.factory:
            self.refuse_unused(*replaced, because="with a factory")
        else:
            self.refuse_unused("options", because="without a factory")


class TrainSection(Section):
    epochs: Count | None = None
    """Length of the run in epochs. Give this or `steps`."""
    steps: Count | None = None
    """Length of the run in updates."""
    steps_per_epoch: Count | None = None
    """Length of an epoch; by default one pass over the training samples, without its incomplete batch."""
    batch_size: Count
    """Images or rays in one update, over all workers."""
    micro_batch_size: Count | None = None
    """Samples in one forward pass, for gradient accumulation. By default up to 4 images or 1,024 rays."""
    validate_every: Count | None = None
    """Steps between validations; by default each epoch. The last step is always validated."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Mixed precision (AMP) in training; scoring is in fp32. `auto` is settled at the first start."""
    exact: bool = False
    """Add gradients in a fixed order, for the same bits on any number of workers."""
    compile: bool = False
    """Run the model's training pass through `torch.compile`."""
    clip_value: Positive | None = None
    """Clamp each gradient element to this size, after `clip_norm`."""
    clip_norm: Positive | None = None
    """Scale the gradient down to this norm."""
    ema: Fraction | None = None
    """Decay of an exponential moving average (EMA) of the weights, which is then what is validated and saved."""
    early_stopping: Count | None = None
    """Stop after this many validations in a row without a better headline score."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.epochs and self.steps:
            raise key_error("steps", f"is {self.steps} and train.epochs is {self.epochs}; keep one of them")
        if not self.epochs and not self.steps:
            raise key_error("steps", "is missing; set it or train.epochs")
        if (size := self.micro_batch_size) and self.batch_size % size:
            problem = f"is {size}, which does not divide train.batch_size ({self.batch_size})"
            raise key_error("micro_batch_size", f"{problem}; try {largest_divisor(self.batch_size, size)}")
        return self


class RunSection(Section):
    workers: Whole | CountRange | Auto = 1
    """Ray workers. `auto` is one a GPU, or else a core; 0 trains in the calling process; [least, most] is elastic."""
    gpu: bool | Auto = "auto"
    """One GPU a worker; `auto` uses GPUs if there are any."""
    cpus: Count | Auto = "auto"
    """Cores, and so torch threads, of each worker; `auto` shares them out, up to 8 each on a cluster."""
    gpu_share: Annotated[float, Field(ge=0.001, le=1)] = 1.0
    """The share of a GPU that each worker reserves: 0.25 puts four workers or trials on one."""
    accelerator_type: Text | None = None
    """The kind of GPU, by Ray's name for it, such as A100 or L4."""
    memory_mb: Count | None = None
    """Memory that each worker reserves on its node, in MiB."""
    resources: dict[str, Annotated[float, Field(ge=0.001)]] = Field(default_factory=dict)
    """Custom resources that each worker reserves, by name."""
    label_selector: dict[str, Text] = Field(default_factory=dict)
    """Labels that a worker's node must have. A value may also be `!a`, `in(a,b)` or `!in(a,b)`."""
    placement_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = "PACK"
    """Whether the workers go on few nodes or on many; the strict ones insist on one node, or on one each."""
    loader_processes: Whole | Auto = "auto"
    """Each worker's, for training and scoring data. `auto` is up to 8, and without a GPU one for every four cores."""
    cache_mb: Whole = 2048
    """Memory for decoded training images, in MiB, which the workers and loader processes of a node share."""
    code: list[Text] = Field(default_factory=list)
    """Folders that hold your own modules. The job file's folder and the working directory are found by themselves."""
    address: Text | None = None
    """An existing Ray cluster, as for `ray.init`. By default RAY_ADDRESS, or else a private local Ray."""
    storage: Text = "runs"
    """Where run folders go: a folder, or an s3:// or gs:// URI."""
    checkpoint_every: Count | Duration = "2m"
    """Steps, or a time such as 10m."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay."""
    retries: Whole = 3
    """Restarts after a lost worker or node."""
    timeout: Duration = "30m"
    """How long to wait for an object store, or for a worker that makes no progress."""
    queue_timeout: Duration | None = None
    """How long to wait for a busy or growing cluster to give the workers; by default `timeout`."""
    profile: bool | CountRange = False
    """Write a torch.profiler trace into the run folder: of the steps [first, last], or a few after the warm-up."""
    log_every: Count = 20
    """Steps between rows of the training history."""
    previews: Whole | list[Text] = 4
    """Validation samples to save as pictures: a number, or their names."""
    trackers: list[Literal["tensorboard", "mlflow", "wandb"]] = Field(default=["tensorboard"])
    """Where the history goes, besides the run folder's Parquet files."""

    @property
    def local_cpus(self) -> int:
        """`cpus`, for work in the calling process."""
        return local_cores() if self.cpus == "auto" else self.cpus

    @property
    def worker_range(self) -> tuple[int, int]:
        """`auto` counts as one, until it has been fitted to a cluster."""
        workers = 1 if self.workers == "auto" else self.workers
        return (workers, workers) if isinstance(workers, int) else (workers[0], workers[1])

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if self.gpu is False:
            self.refuse_unused("gpu_share", "accelerator_type", because="when run.gpu is false")
        if len(set(self.worker_range)) > 1 and self.placement_strategy.startswith("STRICT"):
            problem = f"is {self.placement_strategy}, with which Ray cannot start an elastic run.workers"
            raise key_error("placement_strategy", f"{problem}; use PACK or SPREAD, or one number of workers")
        for name, amount in self.resources.items():
            if own_key := _OWN_KEY_OF_RESOURCE.get(name.lower().partition(":")[0]):
                raise key_error("resources", f"has {name}, which is no custom resource; use run.{own_key}")
            if amount > 1 and amount % 1:
                raise key_error(f"resources.{name}", f"is {amount}; above 1, Ray takes only whole numbers")
        for name, value in self.label_selector.items():
            if not re.fullmatch(rf"([a-z0-9.-]+/)?{_LABEL}", name, re.ASCII):
                raise key_error("label_selector", f"has {name!r}; use a label's name, such as ray.io/market-type")
            if not re.fullmatch(rf"!?({_LABEL}|in\({_LABEL}(, ?{_LABEL})*\))", value, re.ASCII):
                raise key_error(f"label_selector.{name}", f"is {value!r}; write it as a, '!a', 'in(a,b)' or '!in(a,b)'")
        return self


class Job(Section):
    """A checked job file. A task subclasses it with sections of its own."""

    defaults: ClassVar[dict[str, Any]] = {
        "optimizer": {"name": "adamw"},
        "schedule": {"name": "cosine"},
        "train": {"epochs": 10, "batch_size": 32},
    }
    """The task's recipe, which fills in what a job leaves out of the shared sections."""
    default_micro_batch_size: ClassVar[int] = 4
    inference_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that may change for `eval`, `predict` and `export`."""

    name: Text
    """The run folder's name; by default the job file's."""
    task: str
    """`counting`, `rendering`, `segmentation`, or your own as `module:Class`."""
    seed: Whole = 0
    """Decides the first weights, the order of samples and every random draw."""
    data: DataSection
    model: ModelSection = Field(default_factory=ModelSection)
    optimizer: OptimizerSection
    schedule: ScheduleSection
    train: TrainSection
    run: RunSection = Field(default_factory=RunSection)
    tune: TuneSection = Field(default_factory=TuneSection)

    @classmethod
    def defaults_for(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return cls.defaults

    def trained_groups(self) -> tuple[str, ...]:
        """Names of the parameter groups that this job updates."""
        return ("all",)

    def trains_backbone_blocks(self) -> bool:
        """Whether it trains several, which `optimizer.layer_decay` can give different rates."""
        return False

    def rate_factors(self, share_done: float) -> dict[str, float]:
        """For groups whose learning rate has a course of its own: a factor on top of the schedule."""
        return {}

    @classmethod
    def preferred_for_new_jobs(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """By dotted key: what `init` starts from in place of a default that must stay for released job files."""
        return {}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys changed. The values are not checked again."""
        changed = self.model_copy(deep=True)
        for key, value in values.items():
            *sections, leaf = key.split(".")
            setattr(reduce(getattr, sections, changed), leaf, value)
        return changed

    def call_factory(self, key: str) -> Any:
        """What the user's function under this dotted key makes of the job."""
        return import_own(key, attrgetter(key)(self), self.run.code)(self)

    def synchronises_norm(self) -> bool:
        """Whether the model's forward pass itself talks to the other workers."""
        return False

    @property
    def micro_batch_size(self) -> int:
        return cast(int, self.train.micro_batch_size)

    @property
    def micro_batches(self) -> int:
        return self.train.batch_size // self.micro_batch_size

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if self.train.micro_batch_size is None:
            self.train.micro_batch_size = largest_divisor(self.train.batch_size, self.default_micro_batch_size)
        if re.search(r"^\.|[/\\\x00-\x1f]", self.name) or len(self.name.encode()) > 200:
            raise key_error("name", f"is {self.name!r}; use a short folder name with no slash and no leading dot")
        if (floor := getattr(self.schedule, "min_lr", 0)) > self.optimizer.lr:
            raise key_error("schedule.min_lr", f"is {floor}, above optimizer.lr ({self.optimizer.lr}); lower it")
        if not self.trains_backbone_blocks():
            because = "unless several blocks of a model.backbone are trained"
            self.optimizer.refuse_unused("layer_decay", because=because, section="optimizer.")
        groups = self.trained_groups()
        for group in self.optimizer.group_lr.keys() - set(groups):
            raise key_error(f"optimizer.group_lr.{group}", f"is no group that this job trains; use {', '.join(groups)}")
        return self


def largest_divisor(number: int, at_most: int) -> int:
    return next(size for size in range(min(number, at_most), 0, -1) if number % size == 0)


def local_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its host's cores, but is throttled beyond its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    files = (cgroup / name for name in ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # v2, or else v1
    quota, period, *_ = [word for file in files if file.exists() for word in file.read_text().split()] or ("max", "")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores
