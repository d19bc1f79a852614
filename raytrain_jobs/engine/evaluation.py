"""Scores a split: workers share out the samples, without padding, and merge sums and counts."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_jobs.engine.loader import to_device
from raytrain_jobs.engine.plan import share
from raytrain_jobs.engine.seeding import Purpose, seed_generators
from raytrain_jobs.engine.task import Samples, Summary, Task, Totals, with_losses
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.storage.weights import tensor_checksum

_WORST_KEPT = 5


def add_totals(totals: Totals, more: Totals) -> Totals:
    return {**totals, **{name: totals[name] + value if name in totals else value for name, value in more.items()}}


def gather_totals(totals: Totals, worker: Worker) -> Totals:
    return reduce(add_totals, worker.gather({name: value.cpu() for name, value in totals.items()}))


def checksum(value: Any, start: int = 0) -> int:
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

    def feed(self, task: Task, model: nn.Module, samples: Samples, index: int, with_picture: bool) -> None:
        device = next(model.parameters()).device
        seed_generators(task.job.seed, Purpose.SCORING, index, device=device)
        self.checksums[index] = checksum(sample := samples.load(index))
        batch = to_device(task.collate([sample]), device)
        # Always float32, so that a score does not depend on the machine that computes it.
        with torch.no_grad():
            result = task.evaluate(model, batch)
            totals = {name: value.cpu() for name, value in task.tally(result.output, batch).items()}
            self.scores[index] = task.score_sample(totals)
            worst = self.worst_of(task, [*self.worst, index])
            picture = task.preview(result.output, batch) if with_picture or index in worst else None
        picture = picture if picture is None else picture.cpu()
        if with_picture and picture is not None:
            self.pictures[index] = picture
        self.worst = {number: self.worst.get(number, picture) for number in worst}
        self.totals = add_totals(self.totals, totals)
        self.losses[index] = {name: float(value) for name, value in result.named_losses().items()}

    def merged(self, other: "Evaluator") -> "Evaluator":
        return Evaluator(
            add_totals(self.totals, other.totals),
            self.scores | other.scores,
            self.losses | other.losses,
            self.pictures | other.pictures,
            self.worst | other.worst,
            self.checksums | other.checksums,
        )

    def summarise(self, task: Task) -> Summary:
        summary, rows = task.summarise(self.totals), list(self.losses.values())
        losses = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        return replace(summary, metrics=with_losses(summary.metrics, losses))

    def worst_of(self, task: Task, indices: Iterable[int]) -> list[int]:
        headline = task.headline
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


def validate(task: Task, model: nn.Module, worker: Worker) -> Validation | None:
    """The same on every worker. None if told to stop."""
    samples = task.scoring_samples("val")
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
    if task.headline.name not in summary.metrics:
        raise InputError(
            f"The task's headline is {task.headline.name!r}, but its metrics are {', '.join(summary.metrics)}; "
            "return it from summarise."
        )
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
