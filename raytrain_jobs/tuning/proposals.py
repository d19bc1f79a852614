"""The values of a search's trials: the job as written, a grid, random draws, or those of one of Tune's searchers."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.records import Search, Trial
from raytrain_jobs.tuning.space import MOST_DRAWS, Params, applied, draw_all, has_key, short, value_at

if TYPE_CHECKING:
    from raytrain_jobs.runtime.ray_searchers import TuneSearcher

log = logging.getLogger(__name__)
_USUAL_TRIALS, _USUAL_POPULATION = 12, 8
_MOST_KNOWN_IN_A_ROW = 100


class Proposer:
    """The first trial is the job as written. Random values follow from the seed and the trial's number alone."""

    def __init__(self, job: Job, values: Mapping[str, Any]) -> None:
        self._job, self._values, space, filled = job, values, job.tune.space, job.model_dump()
        self._as_written = {key: value_at(filled, key) for key in space if has_key(filled, key)}
        grids = {key: dimension.values for key, dimension in space.items() if dimension.grid}
        self._has_draws = len(grids) < len(space)
        self._grid = [dict(zip(grids, point, strict=True)) for point in product(*grids.values())]
        most = 1 + sum(point != self._as_written for point in self._grid)
        if not self._has_draws:  # points that differ only in keys that do not apply are one
            points = [self._as_written, *map(self._applying, self._grid)]
            self._grid = [point for place, point in enumerate(points) if point not in points[:place]][1:]
        least, asked = 1 + len(self._grid), job.tune.trials
        if grids and asked and (asked < least or (asked > most and not self._has_draws)):
            raise InputError(f"tune.trials is {asked}, but the grid and the job as written make {least}; remove it.")
        usual = _USUAL_POPULATION if job.tune.scheduler == "pbt" else _USUAL_TRIALS
        self.count = (asked or max(least, usual)) if self._has_draws else least
        self._searcher: TuneSearcher | None = None
        self._told: set[str] = set()

    def _applying(self, params: Params) -> Params:
        with suppress(InputError):  # then it is a failed trial, which says why
            return applied(self._values, params)[1]
        return params

    def propose(self, search: Search) -> Params | None:
        """None if the searcher has nothing: for now, or at all."""
        number = len(search.trials)
        if number == 0:
            return self._as_written
        random = np.random.RandomState([self._job.seed % 2**32, number])
        if self._job.tune.search != "random":
            return self._ask(search, random)
        valid, tried = [], [trial.params for trial in search.trials]
        for later in range(len(self._grid)):  # a point at which no drawn key applies is soon used up
            point = self._grid[(number - 1 + later) % len(self._grid)]
            for _ in range(MOST_DRAWS if self._has_draws else 1):
                params = (draw_all(self._job.tune.space, random) if self._has_draws else {}) | point
                with suppress(InputError):
                    valid.append(applied(self._values, params)[1])
                    if valid[-1] not in tried:
                        return valid[-1]
            if not valid:
                return params
        return valid[0]

    def _ask(self, search: Search, random: np.random.RandomState) -> Params | None:
        """The searcher is told all from the record, so a continued search needs none of its saved state."""
        from raytrain_jobs.runtime.ray_searchers import TuneSearcher  # a random search is checked without Ray

        searcher = self._searcher = self._searcher or TuneSearcher(self._job, search, int(random.randint(2**31)))
        for number, trial in enumerate(search.trials):
            if trial.state != "running" and not trial.is_retryable and str(number) not in self._told:
                self._told.add(str(number))
                self._tell(searcher, search, str(number), trial, random)
        space, name, params = self._job.tune.space, str(len(search.trials)), None
        for attempt in range(_MOST_KNOWN_IN_A_ROW + len(search.trials)):
            if (asked := searcher.ask(name)) is None:
                return None
            floats = {key: one.values for key, one in space.items() if "uniform" in one.kind}
            params = self._applying({k: short(v, floats[k]) if k in floats else v for k, v in asked.items()})
            # A searcher with a fixed seed begins each start with the same values.
            twin = next((trial for trial in search.trials if trial.params == params), None)
            if twin is None or attempt == _MOST_KNOWN_IN_A_ROW + len(search.trials) - 1:
                break
            searcher.answer(name, twin.curve, None if twin.state == "running" else _value(search, twin))
        return params

    def _tell(
        self, searcher: "TuneSearcher", search: Search, name: str, trial: Trial, random: np.random.RandomState
    ) -> None:
        value = _value(search, trial)
        if searcher.has_asked(name):
            searcher.answer(name, trial.curve, value)
        elif value is not None:  # a key that did not apply may have had any value
            is_known = searcher.add(draw_all(self._job.tune.space, random) | trial.params, value)
            if not is_known and name != "0":
                log.warning("%s takes no earlier results, so it starts without them.", self._job.tune.search)


def _value(search: Search, trial: Trial) -> float | None:
    """A failed trial counts as the worst, so that the searcher keeps away from it."""
    if trial.state != "failed":
        return search.score(trial)
    scores = [score for other in search.trials if (score := search.score(other)) is not None]
    return min(scores, key=lambda score: search.sign * score, default=None)
