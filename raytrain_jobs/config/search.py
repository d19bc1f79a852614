"""The `tune` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raytrain_jobs.config.section import Count, Duration, Range, Section, Text, check_range, key_error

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
