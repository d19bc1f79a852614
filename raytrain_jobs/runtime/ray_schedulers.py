"""One of Tune's schedulers, under Tune's own controller. It sees each validation once, and no other report."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandForBOHB,
    MedianStoppingRule,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
    ResourceChangingScheduler,
    TrialScheduler,
)

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.own_code import import_own
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.runtime.ray_searchers import validation_result
from raytrain_jobs.storage.records import Search

_MOST_VALIDATIONS = 10**6
_REFUSED = {
    (PopulationBasedTraining, PopulationBasedTrainingReplay): "works on Tune's own checkpoints; use pbt",
    (ResourceChangingScheduler,): "changes the resources that the keys under run set; name its base scheduler",
    (HyperBandForBOHB,): "reaches into Tune's searcher; use ray.tune.schedulers:HyperBandScheduler",
}


def build_scheduler(job: Job, search: Search, validations: int) -> TrialScheduler:
    """`validations` is how many a whole trial has. They are the scheduler's time."""
    config, common = job.tune, {"time_attr": "training_iteration", "metric": search.metric, "mode": search.mode}
    if config.scheduler == "asha":
        rungs = {"grace_period": config.grace, "reduction_factor": config.reduction_factor}
        return ASHAScheduler(**common, **rungs, max_t=_MOST_VALIDATIONS)
    if config.scheduler == "median":
        return MedianStoppingRule(**common, grace_period=config.grace, min_time_slice=math.inf)
    if not config.names_scheduler:
        return FIFOScheduler()
    make, what = (
        import_own("tune.scheduler", str(config.scheduler), job.run.code),
        f"tune.scheduler is {config.scheduler}",
    )
    _refuse_kind(make, what)
    for key in config.scheduler_options.keys() & {"metric", "mode"}:
        raise InputError(f"tune.scheduler_options.{key} is the search's to give; set tune.{key} instead.")
    if config.scheduler_options.get("time_attr", "step") not in ("training_iteration", "step"):
        raise InputError("tune.scheduler_options.time_attr must be training_iteration, for validations, or step.")
    usual = common | ({} if config.scheduler_options.get("time_attr") == "step" else {"max_t": validations})
    taken = {key: value for key, value in usual.items() if key in inspect.signature(make).parameters}
    with explained(Exception, f"{what}, which cannot be set up", "check tune.scheduler_options"):
        scheduler = make(**taken | config.scheduler_options)
    if not isinstance(scheduler, TrialScheduler):
        raise InputError(f"{what}, which is no ray.tune.schedulers.TrialScheduler; name one.")
    _refuse_kind(type(scheduler), what)
    if "metric" not in taken:
        scheduler.set_search_properties(search.metric, search.mode)
    return scheduler


def _refuse_kind(kind: object, what: str) -> None:
    for kinds, reason in _REFUSED.items():
        if isinstance(kind, type) and issubclass(kind, kinds):
            raise InputError(f"{what}, which {reason}.")


class Judge:
    """Passes Tune's calls on to a scheduler, for the trials that were added."""

    def __init__(self, scheduler: TrialScheduler, metric: str) -> None:
        self._scheduler, self._metric = scheduler, metric
        self._results: dict[TuneTrial, list[dict[str, Any]]] = {}
        self._depth = 0

    @property
    def is_deciding(self) -> bool:
        """A trial that ends meanwhile has been stopped by the scheduler itself."""
        return self._depth > 0

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def add(self, controller: Any, trial: TuneTrial) -> None:
        self._results[trial] = []
        self._scheduler.on_trial_add(controller, trial)

    def decide(self, controller: Any, trial: TuneTrial, curve: Sequence[tuple[int, float]], must_go_on: bool) -> str:
        """A trial that `must_go_on` leaves the scheduler's hands when that would stop or pause it."""
        while (shown := self._results.get(trial)) is not None and len(shown) < len(curve):
            shown.append(validation_result(self._metric, len(shown) + 1, *curve[len(shown)]))
            with self._deciding():
                decision = self._scheduler.on_trial_result(controller, trial, shown[-1])
            if decision != TrialScheduler.CONTINUE:
                if not must_go_on:
                    return decision
                self.end(controller, trial)
        return TrialScheduler.CONTINUE

    def end(self, controller: Any, trial: TuneTrial, has_failed: bool = False) -> None:
        if (shown := self._results.pop(trial, None)) is None:
            return
        with self._deciding():
            if has_failed:
                self._scheduler.on_trial_error(controller, trial)
            elif shown and trial.status == TuneTrial.RUNNING:
                self._scheduler.on_trial_complete(controller, trial, shown[-1])
            else:
                self._scheduler.on_trial_remove(controller, trial)

    def choose(self, controller: Any) -> TuneTrial | None:
        return self._scheduler.choose_trial_to_run(controller)
