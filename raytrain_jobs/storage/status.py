"""run.json: the folder's format version, the run's state and its scores."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import RunFolder

Record = TypeVar("Record", bound=BaseModel)
FORMAT = 1
STATUS_FILE = "run.json"


class Scores(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")  # JSON has no NaN

    step: int
    metrics: dict[str, float]


class Start(BaseModel):
    step: int
    workers: int


class Status(BaseModel):
    format: int = FORMAT
    task: str
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    step: int = 0
    total_steps: int = 0
    stopped_early: bool = False
    skipped_steps: int = 0
    best: Scores | None = None
    last: Scores | None = None
    error: str | None = None
    headline: str | None = None
    """The name of the metric that picks the best weights."""
    starts: list[Start] = Field(default_factory=list)
    environment: dict[str, Any] = Field(default_factory=dict)
    """Library versions, processor and threads: what bit-exact results depend on."""


def require_known_format(version: int, path: str) -> None:
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, newer than this release's {FORMAT}; upgrade raytrain-jobs.")


def read_record(folder: RunFolder, name: str, kind: type[Record]) -> Record:
    values = folder.read_json(name)
    if isinstance(values, dict) and isinstance(values.get("format"), int):
        require_known_format(values["format"], folder.path(name))
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(
            f"{folder.path(name)} is not the status of a run; choose another name, or use --fresh."
        ) from error


def read_status(run: RunFolder) -> Status:
    return read_record(run, STATUS_FILE, Status)


def write_status(run: RunFolder, status: Status) -> None:
    run.write(STATUS_FILE, status.model_dump_json(indent=2).encode() + b"\n")


def update_status(run: RunFolder, **changes: Any) -> None:
    write_status(run, read_status(run).model_copy(update=changes))
