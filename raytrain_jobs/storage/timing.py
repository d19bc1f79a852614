"""timing.json: where rank 0's time has gone, over all starts of a run."""

from contextlib import suppress

from pydantic import BaseModel

from raytrain_jobs.run_files import TIMING_FILE
from raytrain_jobs.storage.folder import RunFolder

MOST_DATA_SHARE = 0.2
_LEAST_DATA_SECONDS = 1.0


class Timing(BaseModel):
    """Seconds. Each start's first step is left out: it starts the loaders, compiles and picks kernels."""

    steps: int = 0
    data: float = 0.0
    compute: float = 0.0
    gradient_sync: float = 0.0
    validation: float = 0.0
    saving: float = 0.0

    @property
    def parts(self) -> dict[str, float]:
        return {name.replace("_", " "): seconds for name, seconds in self if name != "steps"}

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def is_starved(self) -> bool:
        return self.data > max(_LEAST_DATA_SECONDS, MOST_DATA_SHARE * self.total)

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(**{name: value + getattr(other, name) for name, value in self})


def read_timing(run: RunFolder) -> Timing:
    """Zeros for a run from before this file, or with a damaged one: nothing depends on it."""
    with suppress(FileNotFoundError, ValueError):
        return Timing.model_validate_json(run.read(TIMING_FILE))
    return Timing()


def write_timing(run: RunFolder, timing: Timing) -> None:
    run.write_json(TIMING_FILE, timing.model_dump())
