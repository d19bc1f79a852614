"""The job's `tune` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raytrain_jobs.config.section import (
    CodeName,
    Count,
    Duration,
    Positive,
    Probability,
    Range,
    Section,
    Text,
    Whole,
    check_range,
    key_error,
)

_Values = Annotated[list[Any], Field(min_length=1)]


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


class PbtSection(Section):
    interval: Count = 1
    """Validations from one judging of the population to the next."""
    quantile: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """This share of the trials, the weakest, take the weights of as many of the strongest."""
    resample: Probability = 0.25
    """How often a value that was taken over is drawn anew, and not perturbed."""
    factors: Annotated[list[Positive], Field(min_length=1)] = Field(default=[0.8, 1.2])
    """A perturbed number is multiplied by one of these. A choice moves to its neighbour in the list."""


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
    search: Literal["random", "optuna"] | CodeName = "random"
    """What proposes the values: `random`, `optuna`, or a searcher of Tune's as `module:Class`. Grids need `random`."""
    search_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for that class."""
    scheduler: Literal["asha", "median", "pbt"] | CodeName | None = "asha"
    """What stops or replaces poor trials: `asha`, `median`, `pbt`, a scheduler of Tune's as `module:Class`, or none."""
    scheduler_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for that class."""
    grace: Count = 1
    """The first validation at which a trial may be stopped or replaced."""
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    """ASHA keeps one trial in this many, and looks again after this many times as many validations."""
    pbt: PbtSection = Field(default_factory=PbtSection)
    repeats: Whole = 0
    """At the end, train the finalists and the job as written again with this many other seeds; at least 2."""
    finalists: Count = 2
    """How many of the best trials are repeated."""

    @property
    def names_scheduler(self) -> bool:
        return ":" in (self.scheduler or "")

    @model_validator(mode="after")
    def _check_scheduler(self) -> Self:
        used = {"asha": ("grace", "reduction_factor"), "median": ("grace",), "pbt": ("grace", "pbt"), None: ()}
        unused = {"grace", "reduction_factor", "pbt", "scheduler_options"}
        unused -= set(used.get(self.scheduler, ["scheduler_options"]))
        self.refuse_unused(*sorted(unused), because=f"when tune.scheduler is {self.scheduler or 'none'}")
        if self.scheduler == "pbt":
            self.refuse_unused("search", because="when tune.scheduler is pbt, which draws its population at random")
        if ":" not in self.search:
            self.refuse_unused("search_options", because=f"when tune.search is {self.search}")
        return self

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        if not self.repeats:
            self.refuse_unused("finalists", because="without tune.repeats")
        elif self.repeats == 1:
            raise key_error("repeats", "is 1, which cannot show the noise; use at least 2")
        elif "seed" in self.space:
            raise key_error("repeats", "changes the seed, which tune.space searches; remove one of them")
        return self

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        for key, dimension in self.space.items():
            if key.partition(".")[0] in ("name", "task", "run", "tune") or not all(key.split(".")):
                raise key_error(f"space.{key}", "cannot be searched; name a key that changes what the job learns")
            if dimension.grid and self.search != "random":
                searcher = "Optuna" if self.search == "optuna" else "tune.search"
                raise key_error(f"space.{key}", f"is a grid, which {searcher} does not take; use choice")
        return self
