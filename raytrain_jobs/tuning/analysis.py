"""What a search's results say: whether the gain exceeds the noise of seeds, and which parameters matter."""

import json
import math
from typing import Any

import numpy as np

from raytrain_jobs.config.job import Job
from raytrain_jobs.storage.records import AS_WRITTEN, Repeat, Search, Trial, Verdict

_SIGNIFICANCE = 0.05
_LEAST_TRIALS = 6


def _finalists(job: Job, search: Search) -> list[Trial]:
    finished = [trial for trial in search.trials if trial.state == "finished" and trial.curve]
    changed = [trial for trial in finished if search.first_params(trial) or trial.changes]
    changed.sort(key=lambda trial: -search.sign * (search.score(trial) or 0.0))
    recipes = [(search.first_params(trial), trial.changes) for trial in changed]
    return [trial for place, trial in enumerate(changed) if recipes[place] not in recipes[:place]][: job.tune.finalists]


def wanted_repeats(job: Job, search: Search) -> list[Repeat]:
    """Of the job as written and the finalists, all with the same seeds. Those that are recorded come as they are."""
    recorded, repeats = {repeat.name: repeat for repeat in search.repeats}, []
    finalists = _finalists(job, search)
    for seed in range(job.seed + 1, job.seed + 1 + job.tune.repeats) if finalists else ():
        repeats.append(Repeat(name=f"{AS_WRITTEN}-seed-{seed}", params={}, first_params={}, of=None, seed=seed))
        for trial in finalists:
            recipe: dict[str, Any] = {"params": trial.params, "first_params": search.first_params(trial)}
            name = f"{trial.name}-seed-{seed}"
            repeats.append(Repeat(name=name, changes=trial.changes, of=trial.name, seed=seed, **recipe))
    return [recorded.get(repeat.name, repeat) for repeat in repeats]


def verdict(job: Job, search: Search) -> Verdict | None:
    """None unless the job as written and a finalist have finished with every seed."""
    from scipy import stats

    scores: dict[str, list[float | None]] = {}
    for repeat in wanted_repeats(job, search):
        score = search.score(repeat) if repeat.state == "finished" else None
        scores.setdefault(repeat.of or AS_WRITTEN, []).append(score)
    whole = {name: np.array(of) for name, of in scores.items() if None not in of}
    if AS_WRITTEN not in whole or len(whole) < 2:
        return None
    finalist = max(sorted(whole.keys() - {AS_WRITTEN}), key=lambda name: search.sign * whole[name].mean())
    gains = search.sign * (whole[finalist] - whole[AS_WRITTEN])
    noise = stats.t.ppf(1 - _SIGNIFICANCE / (len(scores) - 1), len(gains) - 1) * stats.sem(gains)
    first = search.trials[0]
    is_as_written = first.state == "finished" and not search.first_params(first) and not first.changes
    best = first.name if gains.mean() <= 0 and is_as_written else finalist
    means = {name: float(of.mean()) for name, of in whole.items()}
    return Verdict(best=best, finalist=finalist, means=means, gain=float(gains.mean()), noise=float(noise))


def effects(search: Search) -> dict[str, float]:
    """Each parameter by itself, as in a Kruskal-Wallis test, less what chance would explain.

    It uses ranks, since a trial that was stopped early or has diverged has no comparable score, but is a worse one.
    """
    from scipy import stats

    ended = [trial for trial in search.trials if trial.state != "running" and not trial.is_retryable]
    if search.takeovers or len(ended) < _LEAST_TRIALS:  # a trial of PBT has had many values
        return {}
    scores = [None if trial.state == "failed" else search.score(trial) for trial in ended]
    ranks = stats.rankdata([-math.inf if score is None else search.sign * score for score in scores])
    found = {}
    for key in dict.fromkeys(key for trial in ended for key in trial.params):
        has = np.array([key in trial.params for trial in ended])
        groups = _groups([trial.params[key] for trial in ended if key in trial.params])
        reach = has.mean() * ranks[has].var() / (ranks.var() or 1)  # of a key that applies only in some trials
        found[key] = reach * _explained(ranks[has], groups)
    return {key: round(float(found[key]), 3) for key in sorted(found, key=lambda key: -found[key])}


def _groups(values: list[Any]) -> np.ndarray:
    """Many different numbers are cut into a few ranges with as many trials each."""
    names, groups = np.unique([json.dumps(value, sort_keys=True) for value in values], return_inverse=True)
    most = max(3, round(math.sqrt(len(values))))
    if len(names) <= most or not all(type(value) in (int, float) for value in values):
        return groups
    return np.quantile(values, np.arange(1, most) / most).searchsorted(values)


def _explained(ranks: np.ndarray, groups: np.ndarray) -> float:
    """Adjusted R-squared."""
    parts = [ranks[groups == group] for group in np.unique(groups)]
    if len(parts) in (1, len(ranks)) or not ranks.var():
        return 0.0
    within = sum(len(part) * part.var() for part in parts) / (len(ranks) - len(parts))
    return max(0.0, 1 - within / ranks.var(ddof=1))
