"""Finds a task whose `tally` returns a value for each sample, which adding up would mix with other samples'."""

import copy
import math
from contextlib import suppress

import torch
from torch import nn

from raytrain_jobs.engine.loader import to_device
from raytrain_jobs.engine.task import Task, Totals
from raytrain_jobs.errors import InputError


def require_sums(task: Task, model: nn.Module, totals: Totals) -> None:
    """`totals` are of one training micro-batch. Values by sample pass where `summarise` only sums them."""
    size = task.samples_per_micro_batch
    if not any(value.ndim and len(value) % size == 0 for value in totals.values()):
        return
    # A row for each class looks the same, but does not grow with the batch.
    other_size = 1 if size > 1 else 2
    other = _tally_of(task, model, other_size)
    by_sample = [
        name
        for name, value in totals.items()
        if value.ndim and name in other and other[name].ndim and 0 < len(value) * other_size == len(other[name]) * size
    ]
    if by_sample and not _adding_is_harmless(task, totals, by_sample):
        raise InputError(
            f"The task's tally returns a value for each sample under {', '.join(map(repr, by_sample))}. Its results "
            "are added up across batches and workers, so return sums and counts, and divide in summarise."
        )


def _tally_of(task: Task, model: nn.Module, size: int) -> Totals:
    """Empty if the task cannot take a batch of this size."""
    with suppress(Exception), torch.no_grad():
        samples = task.training_samples()
        batch = to_device(task.collate([samples.load(0) for _ in range(size)]), next(model.parameters()).device)
        return task.tally(task.step(copy.deepcopy(model).eval(), batch).output, batch)
    return {}


def _adding_is_harmless(task: Task, totals: Totals, by_sample: list[str]) -> bool:
    """Whether two batches give the same metrics added up as side by side."""
    for first in (totals, totals | {name: torch.ones_like(totals[name]) for name in by_sample}):
        second = first | {name: first[name].roll(1, 0) for name in by_sample}
        added = {name: first[name] + second[name] for name in first}
        try:
            right = task.summarise(added | {name: torch.cat([first[name], second[name]]) for name in by_sample}).metrics
        except Exception:  # it takes them for one number, as they are with a micro-batch of one
            return task.samples_per_micro_batch == 1
        found = task.summarise(added).metrics
        if not all(math.isnan(right[n]) or math.isclose(found[n], right[n], rel_tol=1e-3) for n in right):
            return False
    return True
