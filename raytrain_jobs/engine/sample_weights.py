"""How often each training sample is drawn: by the task's weights, by the user's function, or balanced by class."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from raytrain_jobs.config.job import Job
from raytrain_jobs.engine.task import Samples
from raytrain_jobs.errors import InputError, explained, name_some


def sample_weights(job: Job, samples: Samples) -> np.ndarray | None:
    """float64 [samples]. None where each pass takes each sample once."""
    choice, names = job.train.sample_weights, samples.names
    given: Any
    if choice == "balanced":
        if (classes := samples.classes and samples.classes()) is None:
            fix = "name a function that weighs them, or in a task of your own give Samples its `classes`"
            raise InputError(f"train.sample_weights is balanced, but these samples have no classes; {fix}.")
        source, given = "The task's classes", _balanced(classes)
    elif choice:
        source, given = "The weights of train.sample_weights", job.call_factory("train.sample_weights", list(names))
    elif samples.weights is not None:
        source, given = "The task's sample weights", samples.weights
    else:
        return None
    fix = f"give one for each of the {len(names)} training samples, in their order"
    with explained((TypeError, ValueError), f"{source} are no numbers", fix):
        weights = np.asarray(given, np.float64)
    if weights.shape != (len(names),):
        raise InputError(f"{source} have the shape {list(weights.shape)}; {fix}.")
    if wrong := [names[index] for index in np.flatnonzero(~np.isfinite(weights) | (weights < 0)).tolist()]:
        raise InputError(f"{source} are negative or not finite for {name_some(wrong)}; give 0 or more.")
    if not weights.any():
        raise InputError(f"{source} are all 0; give at least one sample more.")
    return weights


def _balanced(classes: Iterable[Any]) -> list[float]:
    """As if a class were drawn evenly, and then a sample that has it. Having no class is a class too."""
    by_sample = [sorted(set(np.ravel(list(of) if isinstance(of, set) else of).tolist())) or [None] for of in classes]
    counts = Counter(one for of in by_sample for one in of)
    return [sum(1 / counts[one] for one in of) for of in by_sample]
