"""Scores a split: workers share out the samples, without padding, and merge sums and counts."""

import copy
import math
import zlib
from collections.abc import Container, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_jobs.engine.kernels import tf32
from raytrain_jobs.engine.loading import load_ahead, loader_processes, loading_threads
from raytrain_jobs.engine.own_metrics import OwnMetrics, own_metrics
from raytrain_jobs.engine.prefetch import prefetching
from raytrain_jobs.engine.sampling import HostGenerators, Purpose, seed_generators, share
from raytrain_jobs.engine.task import (
    Batch,
    Samples,
    ScoresInBatches,
    StepResult,
    Summary,
    TaskParts,
    Totals,
    UsesTorchmetrics,
    with_losses,
)
from raytrain_jobs.engine.transfers import to_cpu, to_device, to_host
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.storage.weights import tensor_checksum

_WORST_KEPT = 5
_MOST_TOGETHER = 8
_SHARERS_OF_CACHE = 8  # scoring looks less far ahead, so as to evict little that training has fetched


def add_totals(totals: Totals, more: Totals) -> Totals:
    return {**totals, **{name: totals[name] + value if name in totals else value for name, value in more.items()}}


def gather_totals(totals: Totals, worker: Worker) -> Totals:
    return reduce(add_totals, worker.gather(to_host([totals])[0]))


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


@dataclass(frozen=True)
class ScoringSample:
    index: int
    batch: Batch
    """Of this one sample, on the device."""
    checksum: int
    generators: HostGenerators
    """As loading left them, so that a task's own draws do not depend on where it was loaded."""


def scoring_groups(task: TaskParts, count: int, device: torch.device) -> list[range]:
    """The samples that are scored together. Rounding depends on the company, so that never depends on the workers.

    A CPU gains nothing by batches, and its workers share single samples more evenly.
    """
    in_batches = device.type == "cuda" and isinstance(task.training, ScoresInBatches)
    size = min(task.job.micro_batch_size, _MOST_TOGETHER) if in_batches else 1
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def load_groups(
    task: TaskParts, samples: Samples, groups: Sequence[range], device: torch.device, cpus: int
) -> Generator[list[ScoringSample]]:
    indices, load = [index for group in groups for index in group], partial(_load_sample, task, samples)
    processes = min(loader_processes(task.job, device, cpus), len(indices) // 2)
    with (
        prefetching(samples, ([index] for index in indices), _SHARERS_OF_CACHE) as count_sample,
        closing(load_ahead(load, indices, processes, device)) as loaded,
    ):

        def take(index: int) -> ScoringSample:
            # What a loader process could not load or send, such as too large an image for /dev/shm, gets a try here.
            found = to_device(load(index), device) if isinstance(sent := next(loaded), Exception) else sent
            count_sample()
            return ScoringSample(index, **found)

        yield from ([take(index) for index in group] for group in groups)


def _load_sample(task: TaskParts, samples: Samples, index: int) -> Batch:
    seed_generators(task.job.seed, Purpose.SCORING, index)
    with loading_threads(task.job):
        sample = samples.load(index)
        return {"checksum": checksum(sample), "batch": task.data.collate([sample]), "generators": HostGenerators.now()}


@dataclass
class Evaluator:
    """Is fed samples, and then summarised. It keeps no tensor of a sample but the pictures asked for."""

    keeps_metric_inputs: bool = False
    totals: Totals = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    losses: dict[int, dict[str, float]] = field(default_factory=dict)
    pictures: dict[int, Tensor] = field(default_factory=dict)
    worst: dict[int, Tensor | None] = field(default_factory=dict)
    """Pictures of the few samples with the worst scores."""
    checksums: dict[int, int] = field(default_factory=dict)
    metric_inputs: dict[int, Any] = field(default_factory=dict)
    """For a task's torchmetrics, until they are taken."""

    def feed(self, task: TaskParts, model: nn.Module, group: list[ScoringSample], pictured: Container[int]) -> None:
        """For one of the `scoring_groups`. The host waits once for its scores."""
        training, device, batches = task.training, next(model.parameters()).device, [sample.batch for sample in group]
        seed_generators(task.job.seed, Purpose.SCORING, group[0].index, device=device)
        group[0].generators.restore()
        # Always float32, so that a score does not depend on the machine that computes it.
        with torch.no_grad(), tf32(device, allowed=False):
            if len(group) > 1 and isinstance(training, ScoresInBatches):
                results = training.evaluate_together(model, batches)
            else:
                results = [training.evaluate(model, batch) for batch in batches]
            tallies = [training.tally(result.output, batch) for result, batch in zip(results, batches, strict=True)]
            rows = to_host([*tallies, *(result.named_losses() for result in results)])
            for sample, totals, losses in zip(group, rows, rows[len(group) :], strict=False):
                self.checksums[sample.index] = sample.checksum
                self.scores[sample.index] = training.score_sample(totals)
                self.losses[sample.index] = {name: float(value) for name, value in losses.items()}
                self.totals = add_totals(self.totals, totals)
            if self.keeps_metric_inputs and isinstance(training, UsesTorchmetrics):
                for sample, result in zip(group, results, strict=True):
                    self.metric_inputs[sample.index] = to_cpu(training.metric_inputs(result.output, sample.batch))
            self._draw(task, group, results, pictured)

    def _draw(
        self, task: TaskParts, group: list[ScoringSample], results: list[StepResult], pictured: Container[int]
    ) -> None:
        worst = self.worst_of(task, [*self.worst, *(sample.index for sample in group)])
        for sample, result in zip(group, results, strict=True):
            if sample.index in pictured or sample.index in worst:
                picture = task.training.preview(result.output, sample.batch)
                self.worst[sample.index] = picture = picture if picture is None else picture.cpu()
                if sample.index in pictured and picture is not None:
                    self.pictures[sample.index] = picture
        self.worst = {index: self.worst[index] for index in worst}

    def take_metric_inputs(self) -> dict[int, Any]:
        taken, self.metric_inputs = self.metric_inputs, {}
        return taken

    def add(self, task: TaskParts, later: "Evaluator") -> None:
        """Takes in the samples of another, and keeps only the pictures of the worst."""
        self.totals = add_totals(self.totals, later.totals)
        for name, rows in vars(later).items():
            if isinstance(rows, dict) and name != "totals":
                vars(self)[name].update(rows)
        self.worst = {index: self.worst[index] for index in self.worst_of(task, self.worst)}

    def summarise(self, task: TaskParts, own: OwnMetrics | None = None) -> Summary:
        summary, rows = task.training.summarise(self.totals), [self.losses[index] for index in sorted(self.losses)]
        losses = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        return replace(summary, metrics=with_losses(summary.metrics | (own.compute() if own else {}), losses))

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
    own = own_metrics(task, worker.device)
    evaluator = Evaluator(keeps_metric_inputs=bool(own))
    model.eval()
    groups = scoring_groups(task, len(samples.names), worker.device)
    shared_out = share(len(groups), worker.rank, worker.world_size)
    # Torchmetrics need the samples in order. In turns, only one sample from each worker is ever waiting.
    mine = groups[worker.rank :: worker.world_size] if own else [groups[number] for number in shared_out]
    with closing(load_groups(task, samples, mine, worker.device, worker.cpus)) as loaded:
        for turn in range(math.ceil(len(groups) / worker.world_size)):
            if not (stops := worker.should_stop()) and turn < len(mine):
                worker.mark(f"validating {samples.names[mine[turn][0]]}")
                evaluator.feed(task, model, next(loaded), previews)
            if own:
                by_worker = worker.gather(None if stops else evaluator.take_metric_inputs())
                stops = None in by_worker
                for inputs in filter(None, by_worker):
                    own.update(inputs, samples.names)
            if stops:
                break
    whole = Evaluator()
    for part in worker.gather(evaluator):
        whole.add(task, part)
    if len(whole.scores) < len(samples.names):
        return None
    names, summary = samples.names, whole.summarise(task, own)
    if (headline := task.training.headline.name) not in summary.metrics:
        problem = f"The task's headline is {headline!r}, but its metrics are {', '.join(summary.metrics)}"
        raise InputError(f"{problem}; name one of those, or add that metric.")
    return Validation(
        summary,
        [{"sample": name, **whole.scores[index]} for index, name in enumerate(names)],
        {names[index]: picture for index, picture in whole.pictures.items()},
        {names[i]: picture for i, picture in whole.worst.items() if picture is not None},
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
