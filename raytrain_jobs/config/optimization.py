"""The `optimizer` and `schedule` sections. Each kind accepts only the keys that it uses."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raytrain_jobs.config.section import Count, NonNegative, Positive, Section, Whole, key_error

_BelowOne = Annotated[float, Field(ge=0, lt=1)]


class _Optimizer(Section):
    lr: Positive = 0.001
    """The learning rate, before the schedule."""
    group_lr: dict[str, Positive] = Field(default_factory=dict)
    """Rates of single parameter groups, by name. They follow the schedule in proportion."""
    weight_decay: NonNegative = 0.0
    """Applies to every parameter; decoupled in AdamW only."""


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
ScheduleSection = Annotated[
    Constant | Poly | Cosine | CosineRestarts | Step | MultiStep | Exponential, Field(discriminator="name")
]
