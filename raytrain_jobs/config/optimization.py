"""The job's `optimizer` and `schedule`: a section for each kind, told apart by `name`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raytrain_jobs.config.section import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Text,
    Whole,
    check_range,
    key_error,
)

DEFAULT_LR = 0.001
_BelowOne = Annotated[float, Field(ge=0, lt=1)]


class _Optimizer(Section):
    lr: Positive = DEFAULT_LR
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


class OwnOptimizer(_Optimizer):
    name: Literal["custom"]
    lr: Positive | None = None  # type: ignore[assignment]
    """Replaces the rate that the factory gives its optimiser."""
    factory: Text
    """`module:function` from `(job, groups)` to a torch optimiser. With it, `name` may be left out."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Settings for that function."""

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.lr is None:
            self.refuse_unused("group_lr", "layer_decay", because="without optimizer.lr")
        return self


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


class TorchSchedule(_Schedule):
    """One that a torch scheduler drives, so that the rate is no formula of the step."""


class _ByScore(TorchSchedule):
    monitor: Literal["headline", "loss"] = "headline"
    """The validation score whose plateaus lower the rate: the task's `headline` metric, or its `loss`."""


class OneCycle(TorchSchedule):
    name: Literal["one_cycle"]
    pct_start: Fraction = 0.3
    """The share of the run in which the rate rises to `optimizer.lr`."""
    div_factor: Annotated[float, Field(ge=1)] = 25.0
    """The first rate is `optimizer.lr` over this."""
    final_div_factor: Positive = 1e4
    """The last rate is the first over this."""
    momentum: Annotated[list[_BelowOne], AfterValidator(check_range)] | None = None
    """[lowest, highest]: cycle the momentum, or Adam's first beta, against the rate. Torch's is [0.85, 0.95]."""


class Plateau(_ByScore):
    name: Literal["plateau"]
    gamma: Fraction = 0.1
    """The factor of each decay."""
    patience: Whole = 10
    """The rate falls after more than this many validations in a row without a better score."""
    threshold: NonNegative = 1e-4
    """A better score must differ from the best by this share of it."""
    min_lr: NonNegative = 0.0
    """The rate at the end of the decay."""


class OwnSchedule(_ByScore):
    name: Literal["custom"]
    factory: Text
    """`module:function` from `(job, optimizer)` to a torch scheduler. With it, `name` may be left out."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Settings for that function."""


OptimizerSection = Annotated[Sgd | Adam | OwnOptimizer, Field(discriminator="name")]
Formula = Constant | Poly | Cosine | CosineRestarts | Step | MultiStep | Exponential
ScheduleSection = Annotated[Formula | OneCycle | Plateau | OwnSchedule, Field(discriminator="name")]
