"""Scores a split: workers share out the samples, without padding, and merge sums and counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor, nn

from raytrain_jobs.engine.loader import to_device
from raytrain_jobs.engine.plan import share
from raytrain_jobs.engine.seeding import Purpose, seed_generators
from raytrain_jobs.engine.task import Samples, Summary, Task, Totals
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError, name_some


def add_totals(totals: Totals, more: Totals) -> Totals:
    return {**totals, **{name: totals[name] + value if name in totals else value for name, value in more.items()}}


def gather_totals(totals: Totals, worker: Worker) -> Totals:
    return reduce(add_totals, worker.gather({name: value.cpu() for name, value in totals.items()}))


@dataclass
class Evaluator:
    """Is fed samples, and then summarised. It keeps no tensor of a sample but the pictures asked for."""

    totals: Totals = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    losses: dict[int, dict[str, float]] = field(default_factory=dict)
    pictures: dict[int, Tensor] = field(default_factory=dict)

    def feed(self, task: Task, model: nn.Module, samples: Samples, index: int, with_picture: bool) -> None:
        device = next(model.parameters()).device
        seed_generators(task.job.seed, Purpose.SCORING, index, device=device)
        batch = to_device(task.collate([samples.load(index)]), device)
        # Always float32, so that a score does not depend on the machine that computes it.
        with torch.no_grad():
            result = task.evaluate(model, batch)
            totals = {name: value.cpu() for name, value in task.tally(result.output, batch).items()}
            if with_picture:
                self.pictures[index] = task.preview(result.output, batch).cpu()
        self.totals = add_totals(self.totals, totals)
        self.scores[index] = task.score_sample(totals)
        self.losses[index] = {name: float(value) for name, value in result.named_losses().items()}

    def merged(self, other: "Evaluator") -> "Evaluator":
        return Evaluator(
            add_totals(self.totals, other.totals),
            self.scores | other.scores,
            self.losses | other.losses,
            self.pictures | other.pictures,
        )

    def summarise(self, task: Task) -> Summary:
        summary, rows = task.summarise(self.totals), list(self.losses.values())
        losses = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        return replace(summary, metrics=summary.metrics | losses)

    def worst_first(self, task: Task) -> list[int]:
        headline = task.headline
        sign = 1 if headline.higher_is_better else -1
        scored = {i: sign * row[headline.name] for i, row in self.scores.items() if headline.name in row}
        return sorted(scored, key=lambda index: -math.inf if math.isnan(scored[index]) else scored[index])


def validate(task: Task, model: nn.Module, worker: Worker) -> tuple[Summary, dict[str, Tensor]] | None:
    """The validation split's summary and preview pictures, the same on every worker. None if told to stop."""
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
    return whole.summarise(task), {samples.names[index]: picture for index, picture in whole.pictures.items()}


def preview_indices(choice: int | list[str], names: Sequence[str]) -> set[int]:
    if isinstance(choice, int):
        count = min(choice, len(names))
        return {number * len(names) // count for number in range(count)}
    for name in set(choice) - set(names):
        raise InputError(f"run.previews has {name!r}, which is no validation sample; they are {name_some(names)}.")
    return {names.index(name) for name in choice}
