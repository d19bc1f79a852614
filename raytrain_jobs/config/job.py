"""The job's schema: the sections that all tasks share. A task subclasses Job to add `data`, `model` and `loss`."""

import math
import os
import re
from collections.abc import Mapping
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, model_validator

from raytrain_jobs.config.optimization import OneCycle, OptimizerSection, ScheduleSection
from raytrain_jobs.config.own_code import import_own
from raytrain_jobs.config.search import TuneSection
from raytrain_jobs.config.section import (
    Auto,
    CodeName,
    Count,
    CountRange,
    Duration,
    Fraction,
    Positive,
    Section,
    Text,
    Whole,
    key_error,
)

_LABEL = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_OWN_KEY_OF_RESOURCE = {
    "cpu": "cpus",
    "gpu": "gpu_share",
    "memory": "memory_mb",
    "accelerator_type": "accelerator_type",
}
PLACEMENT_KEYS = ("gpu_share", "accelerator_type", "memory_mb", "resources", "label_selector", "placement_strategy")
"""Those under `run` that only Ray workers can follow."""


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


class OwnCallback(Section):
    factory: CodeName
    """`module:Class`"""
    options: dict[str, Any] = Field(default_factory=dict)
    """Its arguments."""


class Change(Section):
    step: Count
    """The values hold once this many steps have been taken."""
    values: dict[str, Any]
    """By dotted key."""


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
    sample_weights: Literal["balanced"] | CodeName | None = None
    """Draw samples by weight, with replacement: `balanced` by class, or `module:function` from `(job, names)`."""
    shuffle_blocks: Count | None = None
    """For [shards](large-data.md#order): shuffle the blocks, and mix the samples of this many at a time."""
    callbacks: list[CodeName | OwnCallback] = Field(default_factory=list)
    """[Your own](training-logic.md#callbacks), each `module:Class` or `{factory: module:Class, options: {...}}`."""
    changes: list[Change] = Field(default_factory=list)
    """Values that [change mid-run](training-logic.md#changing-values-mid-run), each `{step: N, values: {...}}`."""

    @model_validator(mode="after")
    def _check_changes(self) -> Self:
        if (steps := [change.step for change in self.changes]) != sorted(set(steps)):
            raise key_error("changes", f"has the steps {steps}; list them in rising order, each once")
        return self

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.sample_weights:
            self.refuse_unused("shuffle_blocks", because="with train.sample_weights, which draws from all over")
        return self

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
    disk_cache_mb: Whole | None = None
    """Disk for [fetched data](large-data.md#the-disk-cache) on each node, in MiB; by default 80% of what is free."""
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
    changing_keys: ClassVar[tuple[str, ...]] = (
        *("optimizer.", "schedule.", "loss.", "data.augment."),
        *("train.clip_norm", "train.clip_value", "train.ema"),
    )
    """Keys, and sections, whose values may change during a run."""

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

    def why_fixed(self, key: str) -> str | None:
        """Why this dotted key cannot change during a run, if it cannot."""
        if key == "train.ema" and not self.train.ema:
            return "an average cannot be turned on or off; keep train.ema above 0 throughout"
        if key == "optimizer.decay_norms_and_biases" or (
            key == "optimizer.layer_decay" and not self.optimizer.layer_decay
        ):
            return "it would regroup the parameters"
        if key in ("optimizer.name", "schedule.name", "schedule.unit") or key.endswith(".factory"):
            return "what has been learned so far depends on it"
        if not key.startswith(self.changing_keys):
            return f"only these can: {', '.join(one + '*' * one.endswith('.') for one in self.changing_keys)}"
        return None

    def call_factory(self, key: str, *arguments: object) -> Any:
        """What the user's function under this dotted key makes of the job."""
        return import_own(key, attrgetter(key)(self), self.run.code)(self, *arguments)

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
        if (floor := getattr(self.schedule, "min_lr", 0)) > (self.optimizer.lr or math.inf):
            raise key_error("schedule.min_lr", f"is {floor}, above optimizer.lr ({self.optimizer.lr}); lower it")
        if isinstance(self.schedule, OneCycle) and self.schedule.momentum and self.optimizer.name == "sgd":
            self.optimizer.refuse_unused("momentum", because="with schedule.momentum", section="optimizer.")
        for place, change in enumerate(self.train.changes):
            for key in change.values:
                if reason := self.why_fixed(key):
                    raise key_error(f"train.changes[{place}]", f"has {key}, which cannot change during a run: {reason}")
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
