"""The best weights, and `validation/`, which describes them to a report that has neither the data nor the model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.storage.history import write_picture
from raytrain_jobs.storage.status import Scores, read_status, update_status
from raytrain_jobs.storage.weights import Weights, read_weights, weights_file, write_weights

_DETAILS_FILE = "validation/summary.json"


class _Details(BaseModel):
    step: int
    table: list[dict[str, Any]] | None = None
    confusion: list[list[int]] | None = None
    scores: list[dict[str, Any]] | None = None
    checksums: list[int] | None = None
    worst: dict[str, str] | None = None


def write_best(run: RunFolder, weights: Weights, details: dict[str, Any], worst: Mapping[str, Tensor]) -> None:
    """The details go first and come back last, so that wherever a kill falls they describe no other weights."""
    run.delete(_DETAILS_FILE)
    write_weights(run, "best", weights)
    update_status(run, best=weights.scores)
    files = {sample: write_picture(run, "validation", sample, picture) for sample, picture in worst.items()}
    for name in set(run.list("validation")) - set(files.values()):
        run.delete(name)
    run.write_json(_DETAILS_FILE, {"step": weights.scores.step, **details, "worst": files})


def read_details(run: RunFolder, best: Scores | None) -> dict[str, Any]:
    """Empty unless they are whole, and of these weights."""
    with suppress(InputError):
        details = run.read_json(_DETAILS_FILE, _Details)
        if best and details.step == best.step:
            return details.model_dump(exclude_none=True)
    return {}


def best_scores(run: RunFolder, recorded: Scores | None) -> Scores | None:
    """Those that run.json has `recorded`, unless a kill has left newer weights."""
    if read_details(run, recorded):
        return recorded
    try:
        return read_weights(run, "best").scores
    except InputError:
        return recorded


def checked_best(run: RunFolder, tell: Callable[[str], None]) -> Weights | None:
    """The best weights. If they are lost, it restores them where `last` is the same, and says what happened."""
    name, recorded = weights_file("best"), read_status(run).best
    with suppress(InputError):
        best = read_weights(run, "best")
        if not best.is_intact:
            tell(f"{run.path(name)} has been edited or damaged since it was scored.")
        return best
    problem = f"{run.path(name)} is missing"
    if run.exists(name):
        run.move(name, aside := f"damaged/best-{unique_stamp()}.safetensors")
        problem = f"{run.path(name)} was damaged, and is now {aside}"
    elif recorded is None:
        return None
    with suppress(InputError):
        if (last := read_weights(run, "last")).is_intact and last.scores == recorded:
            write_weights(run, "best", last)
            tell(f"{problem}. It has been restored from the last weights, which are the same.")
            return last
    lost = f" The weights of step {recorded.step} are lost, unless you put a copy back." if recorded else ""
    tell(f"{problem}.{lost} Until then, the best weights are picked from the validations that follow.")
    return None
