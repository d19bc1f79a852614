"""Scores a split: workers share out the samples, without padding, and merge sums and counts."""

import copy
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_jobs.engine.sampling import Purpose, seed_generators, share, to_device
from raytrain_jobs.engine.task import Samples, Summary, TaskParts, Totals, with_losses
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.storage.weights import tensor_checksum

_WORST_KEPT = 5


def add_totals(totals: Totals, more: Totals) -> Totals:
    return {**totals, **{name: totals[name] + value if name in totals else value for name, value in more.items()}}


def gather_totals(totals: Totals, worker: Worker) -> Totals:
    return reduce(add_totals, worker.gather({name: value.cpu() for name, value in totals.items()}))


def checksum(value: object, start: int = 0) -> int:
    """Of the numbers and text in a sample or a record."""
    if isinstance(value, Tensor):
        return tensor_checksum(value, start) if value.layout == torch.strided else start
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), start)
    if isinstance(value, int | float | str | np.generic):
        return zlib.crc32(ascii(value.item() if isinstance(value, np.generic) else value).encode(), start)
    if is_dataclass(value):
        value = [getattr(value, part.name, None) for part in fields(value)]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return reduce(lambda so_far, part: checksum(part, so_far), parts, start)


@dataclass
class Evaluator:
    """Is fed samples, and then summarised. It keeps no tensor of a sample but the pictures asked for."""

    totals: Totals = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    losses: dict[int, dict[str, float]] = field(default_factory=dict)
    pictures: dict[int, Tensor] = field(default_factory=dict)
    worst: dict[int, Tensor | None] = field(default_factory=dict)
    """Pictures of the few samples with the worst scores."""
    checksums: dict[int, int] = field(default_factory=dict)

    def feed(self, task: TaskParts, model: nn.Module, samples: Samples, index: int, with_picture: bool) -> None:
        device = next(model.parameters()).device
        seed_generators(task.job.seed, Purpose.SCORING, index, device=device)
        self.checksums[index] = checksum(sample := samples.load(index))
        batch = to_device(task.data.collate([sample]), device)
        # Always float32, so that a score does not depend on the machine that computes it.
        with torch.no_grad():
            result = task.training.evaluate(model, batch)
            totals = {name: value.cpu() for name, value in task.training.tally(result.output, batch).items()}
            self.scores[index] = task.training.score_sample(totals)
            worst = self.worst_of(task, [*self.worst, index])
            picture = task.training.preview(result.output, batch) if with_picture or index in worst else None
        picture = picture if picture is None else picture.cpu()
        if with_picture and picture is not None:
            self.pictures[index] = picture
        self.worst = {number: self.worst.get(number, picture) for number in worst}
        self.totals = add_totals(self.totals, totals)
        self.losses[index] = {name: float(value) for name, value in result.named_losses().items()}

    def merged(self, other: "Evaluator") -> "Evaluator":
        by_sample = {name: rows | vars(other)[name] for name, rows in vars(self).items() if name != "totals"}
        return Evaluator(add_totals(self.totals, other.totals), **by_sample)

    def summarise(self, task: TaskParts) -> Summary:
        summary, rows = task.training.summarise(self.totals), list(self.losses.values())
        losses = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        return replace(summary, metrics=with_losses(summary.metrics, losses))

    def worst_of(self, task: TaskParts, indices: Iterable[int]) -> list[int]:
        headline = task.training.headline
        sign = 1 if headline.higher_is_better else -1
        scored = {i: sign * self.scores[i][headline.name] for i in indices if headline.name in self.scores[i]}
        return sorted(scored, key=lambda i: (-math.inf if math.isnan(scored[i]) else scored[i], i))[:_WORST_KEPT]


@dataclass(frozen=True)
class Validation:
    summary: Summary
    scores: list[dict[str, Any]]
    """A row a sample."""
    previews: dict[str, Tensor]
    worst: dict[str, Tensor]
    checksums: list[int]
    """Of each sample as it was loaded. Scores compare only while these stay the same."""


def validate(task: TaskParts, model: nn.Module, worker: Worker) -> Validation | None:
    """The same on every worker. None if told to stop."""
    samples = task.data.scoring_samples("val")
    previews = preview_indices(task.job.run.previews, samples.names)
    evaluator = Evaluator()
    model.eval()
    for index in share(len(samples.names), worker.rank, worker.world_size):
        if worker.should_stop():
            break
        worker.mark(f"validating {samples.names[index]}")
        evaluator.feed(task, model, samples, index, with_picture=index in previews)
    whole = reduce(Evaluator.merged, worker.gather(evaluator))
    if len(whole.scores) < len(samples.names):
        return None
    names, summary = samples.names, whole.summarise(task)
    if (headline := task.training.headline.name) not in summary.metrics:
        problem = f"The task's headline is {headline!r}, but its metrics are {', '.join(summary.metrics)}"
        raise InputError(f"{problem}; return it from summarise.")
    return Validation(
        summary,
        [{"sample": name, **whole.scores[index]} for index, name in enumerate(names)],
        {names[index]: picture for index, picture in whole.pictures.items()},
        {names[i]: picture for i in whole.worst_of(task, whole.worst) if (picture := whole.worst[i]) is not None},
        [whole.checksums[index] for index in range(len(names))],
    )


def preview_indices(choice: int | list[str], names: Sequence[str]) -> set[int]:
    if isinstance(choice, int):
        count = min(choice, len(names))
        return {number * len(names) // count for number in range(count)}
    for name in set(choice) - set(names):
        raise InputError(f"run.previews has {name!r}, which is no validation sample; they are {name_some(names)}.")
    return {names.index(name) for name in choice}


def require_sums(task: TaskParts, model: nn.Module, totals: Totals) -> None:
    """Refuses a `tally` with a value for each sample, unless `summarise` only sums them. `totals` are a batch's."""
    size = task.data.samples_per_micro_batch
    if not any(value.ndim and len(value) % size == 0 for value in totals.values()):
        return
    # A row for each class looks the same, but does not grow with the batch.
    other_size = 1 if size > 1 else 2
    other = _tally_of(task, model, other_size)
    with_rows = [name for name in totals if name in other and totals[name].ndim and other[name].ndim]
    by_sample = [name for name in with_rows if 0 < len(totals[name]) * other_size == len(other[name]) * size]
    if by_sample and not _adding_is_harmless(task, totals, by_sample):
        raise InputError(
            f"The task's tally returns a value for each sample under {', '.join(map(repr, by_sample))}. Its results "
            "are added up across batches and workers, so return sums and counts, and divide in summarise."
        )


def _tally_of(task: TaskParts, model: nn.Module, size: int) -> Totals:
    """Empty if the task cannot take a batch of this size."""
    with suppress(Exception), torch.no_grad():
        samples = task.data.training_samples()
        batch = to_device(task.data.collate([samples.load(0) for _ in range(size)]), next(model.parameters()).device)
        return task.training.tally(task.training.step(copy.deepcopy(model).eval(), batch).output, batch)
    return {}


def _adding_is_harmless(task: TaskParts, totals: Totals, by_sample: list[str]) -> bool:
    """Whether two batches give the same metrics added up as side by side."""
    for first in (totals, totals | {name: torch.ones_like(totals[name]) for name in by_sample}):
        second = first | {name: first[name].roll(1, 0) for name in by_sample}
        added = {name: first[name] + second[name] for name in first}
        side_by_side = added | {name: torch.cat([first[name], second[name]]) for name in by_sample}
        try:
            right = task.training.summarise(side_by_side).metrics
        except Exception:  # it takes them for one number, as they are with a micro-batch of one
            return task.data.samples_per_micro_batch == 1
        found = task.training.summarise(added).metrics
        if not all(math.isnan(right[n]) or math.isclose(found[n], right[n], rel_tol=1e-3) for n in right):
            return False
    return True
