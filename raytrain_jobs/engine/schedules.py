"""The learning-rate schedule. It follows from the step and the validation scores, so it has no state to save."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from raytrain_jobs.config import optimization as kinds
from raytrain_jobs.engine.own_optimizer import with_a_rate
from raytrain_jobs.engine.sampling import Plan, Purpose, seed_generators
from raytrain_jobs.engine.task import Headline
from raytrain_jobs.errors import InputError, explained

ScoreHistory = Sequence[float]
"""The monitored score of each validation so far."""


def _monitored(plan: Plan, headline: Headline) -> Headline:
    return Headline("loss", False) if getattr(plan.job.schedule, "monitor", None) == "loss" else headline


def monitored_score(plan: Plan, headline: Headline, metrics: Mapping[str, float]) -> float:
    if (name := _monitored(plan, headline).name) not in metrics:
        raise InputError("schedule.monitor is loss, but this task's validation has none; remove it.")
    return metrics[name]


class Schedule:
    """Sets the rates of one optimiser. A torch scheduler is made anew at each start, and stepped up to the run."""

    def __init__(self, plan: Plan, optimizer: Optimizer, headline: Headline) -> None:
        self._plan, self._optimizer, config = plan, optimizer, plan.job.schedule
        self._lr = plan.job.optimizer.lr or float(optimizer.param_groups[0]["lr"])
        self._scheduler: Any = None
        if isinstance(config, kinds.TorchSchedule):
            self._scheduler = _build_scheduler(plan, optimizer, _monitored(plan, headline))
        self._rates = [float(group["lr"]) for group in optimizer.param_groups]
        """As the scheduler left them, before the warm-up and the job's `rate_factors`."""
        self._calls = 0

    def apply(self, step: int, scores: ScoreHistory) -> float:
        """For update `step`, counted from 0. Returns the rate of a group that has none of its own."""
        groups, job = self._optimizer.param_groups, self._plan.job
        if self._scheduler is None:
            lr = learning_rate(self._plan, step, self._lr)
            rates = [lr * group["lr_ratio"] for group in groups]
        else:
            rates = self._scheduled(step // _unit(self._plan), scores)
            lr = next((rate / g["lr_ratio"] for rate, g in zip(rates, groups, strict=True) if g["lr_ratio"]), 0.0)
        factors = job.rate_factors(step / self._plan.total_steps)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * factors.get(group["group"], 1.0)
        return lr

    def _scheduled(self, time: int, scores: ScoreHistory) -> list[float]:
        groups, config = self._optimizer.param_groups, self._plan.job.schedule
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate
        by_score = isinstance(self._scheduler, ReduceLROnPlateau)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # of the order of calls, when catching up
            for call in range(self._calls, len(scores) if by_score else time):
                if isinstance(config, kinds.OwnSchedule):
                    seed_generators(self._plan.job.seed, Purpose.SCHEDULE, call)
                self._scheduler.step(*([scores[call]] if by_score else []))
                self._calls += 1
        self._rates = [float(group["lr"]) for group in groups]
        if time >= config.warmup:
            return self._rates
        starts = (config.warmup_lr * group["lr_ratio"] for group in groups)
        return [start + (rate - start) * time / config.warmup for start, rate in zip(starts, self._rates, strict=True)]


def _build_scheduler(plan: Plan, optimizer: Optimizer, score: Headline) -> LRScheduler:
    config, groups = plan.job.schedule, optimizer.param_groups
    mode: Any = "max" if score.higher_is_better else "min"
    if isinstance(config, kinds.OneCycle):
        shape = config.model_dump(include={"pct_start", "div_factor", "final_div_factor"})
        shape |= dict(zip(("base_momentum", "max_momentum"), config.momentum or (), strict=False))
        peaks, total = [group["lr"] for group in groups], math.ceil(plan.total_steps / _unit(plan))
        fix = "change schedule.pct_start, or remove schedule.momentum"
        with explained((ValueError, ZeroDivisionError), "schedule.name is one_cycle, which torch refuses", fix):
            return OneCycleLR(optimizer, peaks, total, cycle_momentum=bool(config.momentum), **shape)
    if isinstance(config, kinds.Plateau):
        floors = [config.min_lr * group["lr_ratio"] for group in groups]
        return ReduceLROnPlateau(optimizer, mode, config.gamma, config.patience, config.threshold, min_lr=floors)
    lengths = {"steps": plan.total_steps, "steps_per_epoch": plan.steps_per_epoch}
    lengths["epochs"] = math.ceil(plan.total_steps / plan.steps_per_epoch)
    rates = [float(group["lr"]) for group in groups]
    job = with_a_rate(plan.job, rates[0]).with_values({f"train.{key}": value for key, value in lengths.items()})
    seed_generators(job.seed, Purpose.SCHEDULE)
    scheduler = job.call_factory("schedule.factory", optimizer)
    what = f"The function of schedule.factory returns a {type(scheduler).__name__}"
    if not isinstance(scheduler, LRScheduler):
        raise InputError(f"{what}; return one of torch.optim.lr_scheduler, or a subclass of its LRScheduler.")
    is_flat = len({float(group.get("initial_lr", group["lr"])) for group in groups}) < min(2, len(set(rates)))
    if is_flat and (job.optimizer.group_lr or job.optimizer.layer_decay):
        fix = "give it each group's, as in max_lr=[group['lr'] for group in optimizer.param_groups]"
        raise InputError(f"{what} with one rate for all groups, despite optimizer.group_lr or layer_decay; {fix}.")
    if not isinstance(scheduler, ReduceLROnPlateau):
        if getattr(config, "monitor", None) == "loss":
            raise InputError(f"{what}, which takes no score; remove schedule.monitor.")
    elif scheduler.mode != mode:
        fix = f"pass mode={mode!r}, or change schedule.monitor"
        raise InputError(f"{what} that looks for the {scheduler.mode} of {score.name}; {fix}.")
    return scheduler


def _unit(plan: Plan) -> int:
    return plan.steps_per_epoch if plan.job.schedule.unit == "epoch" else 1


def learning_rate(plan: Plan, step: int, lr: float | None = None) -> float:
    """The rate of update `step`, counted from 0, for a schedule that is a formula."""
    schedule, unit = plan.job.schedule, _unit(plan)
    if isinstance(schedule, kinds.TorchSchedule):
        raise TypeError(f"{schedule.name} is no formula")
    peak = lr or plan.job.optimizer.lr or kinds.DEFAULT_LR
    return scheduled_rate(schedule, peak, step // unit, math.ceil(plan.total_steps / unit))


def scheduled_rate(schedule: kinds.Formula, lr: float, time: int, total: int) -> float:
    if time < schedule.warmup:
        target = scheduled_rate(schedule, lr, schedule.warmup, total)
        return schedule.warmup_lr + (target - schedule.warmup_lr) * time / schedule.warmup
    elapsed, span = time - schedule.warmup, max(1, total - schedule.warmup)
    match schedule:
        case kinds.Constant():
            return lr
        case kinds.Step():
            return lr * schedule.gamma ** (time // schedule.every)
        case kinds.MultiStep():
            return lr * schedule.gamma ** sum(time >= milestone for milestone in schedule.milestones)
        case kinds.Exponential():
            return lr * schedule.gamma ** (elapsed / (schedule.every or span))
        case kinds.Poly():
            height = max(0.0, 1 - elapsed / span) ** schedule.power
        case kinds.Cosine():
            height = _half_cosine(min(1.0, elapsed / span))
        case kinds.CosineRestarts():
            period = schedule.period
            while schedule.period_factor > 1 and elapsed >= period:
                elapsed, period = elapsed - period, period * schedule.period_factor
            height = _half_cosine(elapsed % period / period)
    return schedule.min_lr + (lr - schedule.min_lr) * height


def _half_cosine(position: float) -> float:
    return (1 + math.cos(math.pi * position)) / 2
