"""Rank 0 picks the best weights, and keeps their score comparable with the newest validation."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from raytrain_jobs.engine.evaluation import Validation
from raytrain_jobs.engine.state import portable
from raytrain_jobs.engine.task import Task
from raytrain_jobs.errors import name_some
from raytrain_jobs.storage.best import checked_best, read_details, write_best
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.status import Scores
from raytrain_jobs.storage.weights import Weights, weights_file


def is_same_score(score: float, other: float) -> bool:
    """Up to what another machine's rounding does."""
    return math.isclose(score, other, rel_tol=1e-4)


class BestWeights:
    """The file may be newer than the checkpoint, so it is the file's score that a validation has to beat."""

    def __init__(self, task: Task, run: RunFolder, tell: Callable[[str], None]) -> None:
        self._task, self._run, self._tell = task, run, tell
        self._read()

    def _read(self) -> Weights | None:
        best = checked_best(self._run, self._tell)
        self.scores = best.scores if best else None
        self._checksums = read_details(self._run, self.scores).get("checksums") if best and best.is_intact else None
        return best

    @property
    def score(self) -> float | None:
        score = self.scores.metrics.get(self._task.headline.name, math.nan) if self.scores else math.nan
        return score if math.isfinite(score) else None

    def to_score_again(self, newest: Validation) -> Weights | None:
        """The best weights, unless they are known to have been scored on the data of `newest`."""
        if self.scores is None or (self._checksums == newest.checksums and self._run.exists(weights_file("best"))):
            return None
        return self._read()

    def scored_again(self, best: Weights, validation: Validation) -> None:
        name, before = self._task.headline.name, self.score
        now = validation.summary.metrics[name]
        if before is not None and not is_same_score(before, now):
            rows = zip(validation.scores, validation.checksums, self._checksums or (), strict=False)
            changed = [row["sample"] for row, new, old in rows if new != old]
            cause = f"The labels or inputs of the val samples {name_some(changed)} have changed. " if changed else ""
            self._tell(
                f"{cause}The best weights, of step {best.scores.step}, were scored again: "
                f"their {name} was {before:.4g} and is now {now:.4g}."
            )
        self._write(best.tensors, best.scores.step, validation)

    def offer(self, model: nn.Module, step: int, validation: Validation) -> None:
        score = validation.summary.metrics[self._task.headline.name]
        if math.isfinite(score) and self._task.headline.beats(score, self.score):
            self._write(portable(model.state_dict()), step, validation)

    def _write(self, tensors: dict[str, Tensor], step: int, validation: Validation) -> None:
        summary, self._checksums = validation.summary, validation.checksums
        self.scores = Scores(step=step, metrics=summary.metrics)
        details = {"table": summary.table, "confusion": summary.confusion, "scores": validation.scores}
        weights = Weights(tensors, self._task.job.model_dump(), self.scores)
        write_best(self._run, weights, details | {"checksums": self._checksums}, validation.worst)
