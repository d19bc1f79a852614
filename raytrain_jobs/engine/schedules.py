"""The learning rate as a pure function of the step, so a schedule has no state to save."""

import math

from raytrain_jobs.config import optimization as kinds
from raytrain_jobs.engine.plan import Plan


def learning_rate(plan: Plan, step: int) -> float:
    """The rate of update `step`, counted from 0, for a group without a rate of its own."""
    schedule = plan.job.schedule
    unit = plan.steps_per_epoch if schedule.unit == "epoch" else 1
    return scheduled_rate(schedule, plan.job.optimizer.lr, step // unit, math.ceil(plan.total_steps / unit))


def scheduled_rate(schedule: kinds.ScheduleSection, lr: float, time: int, total: int) -> float:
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
