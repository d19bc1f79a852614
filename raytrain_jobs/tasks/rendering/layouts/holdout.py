"""Validation views for a scene that names none."""

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.records import View


def with_validation(splits: dict[str, list[View]], config: Data) -> dict[str, list[View]]:
    if splits.get("val") and config.holdout_every != Data.model_fields["holdout_every"].default:
        raise InputError(
            f"data.holdout_every is {config.holdout_every}, but the data names its validation views; remove it."
        )
    if splits.get("val"):
        return splits
    views, every = splits.get("train", []), config.holdout_every
    return splits | {"train": [view for number, view in enumerate(views) if number % every], "val": views[::every]}
