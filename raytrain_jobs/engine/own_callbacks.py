"""`train.callbacks`: the user's objects, and what their hooks are given."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from raytrain_jobs.config.job import Job, OwnCallback
from raytrain_jobs.config.own_code import import_own
from raytrain_jobs.errors import InputError, explained

HOOKS = ("on_start", "before_update", "after_step", "after_validation", "on_end")
_STATE_METHODS = ("state_dict", "load_state_dict")


@dataclass
class Run:
    """What a callback's hook is given. But for `is_main`, it is the same on every worker."""

    job: Job
    model: nn.Module
    optimizer: Optimizer
    step: int
    """The step that is being taken or has just been, counted from 1."""
    total_steps: int
    is_main: bool
    """True on one worker, for what must happen once, such as writing a file."""
    losses: dict[str, float]
    """Of this step, in `before_update` and `after_step`."""
    metrics: dict[str, float]
    """Of the newest validation."""
    numbers: dict[str, float] = field(default_factory=dict, init=False)
    pictures: dict[str, Tensor] = field(default_factory=dict, init=False)
    wants_stop: bool = field(default=False, init=False)

    def log(self, name: str, value: float | Tensor) -> None:
        """Adds a number to the run's history, in the split `callback`."""
        with explained((TypeError, ValueError, RuntimeError), f"A callback cannot log {name!r}", "give one number"):
            self.numbers[str(name)] = float(value.detach() if isinstance(value, Tensor) else value)

    def log_picture(self, name: str, picture: Tensor) -> None:
        """Saves a picture, uint8 [3, H, W], among the run's previews."""
        is_picture = isinstance(picture, Tensor) and picture.dtype == torch.uint8 and picture.ndim == 3
        if not is_picture or len(picture) != 3:
            raise InputError(f"A callback cannot log the picture {name!r}; give a uint8 tensor of shape [3, H, W].")
        self.pictures[str(name)] = picture

    def stop(self) -> None:
        """Finishes the run after this step, which is then validated and saved."""
        self.wants_stop = True


class Callback:
    """For `train.callbacks`. Every worker calls the hooks, with the global random generators seeded alike."""

    def on_start(self, run: Run) -> None:
        """At each start of the run, after `load_state_dict`. What it logs counts only at step 0."""

    def before_update(self, run: Run) -> None:
        """The gradients are the whole batch's, unscaled and clipped. It is not called for a skipped step."""

    def after_step(self, run: Run) -> None:
        """After each step."""

    def after_validation(self, run: Run) -> None:
        """After each validation."""

    def on_end(self, run: Run) -> None:
        """After the last validation of a run that has finished."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of it: tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Its tensors are on the CPU."""


class OwnCallbacks:
    def __init__(self, job: Job) -> None:
        entries = (OwnCallback(factory=one) if isinstance(one, str) else one for one in job.train.callbacks)
        self._by_key = {(key := f"train.callbacks[{n}]"): _build(key, one, job) for n, one in enumerate(entries)}

    def have(self, hook: str) -> bool:
        return any(_has(callback, hook) for callback in self._by_key.values())

    def call(self, hook: str, run: Run) -> str | None:
        """Returns the class of the first that asks to stop."""
        stopper, rates = None, _rates(run.optimizer)
        for callback in self._by_key.values():
            if _has(callback, hook):
                getattr(callback, hook)(run)
                stopper = stopper or (type(callback).__name__ if run.wants_stop else None)
                if hook not in ("before_update", "on_end") and _rates(run.optimizer) != rates:
                    problem = f"{type(callback).__name__}.{hook} sets a learning rate, which the schedule would replace"
                    raise InputError(f"{problem}; set it in before_update at every step, or use schedule.factory.")
        return stopper

    def states(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._by_key.items() if _has(callback, "state_dict")}

    def load_states(self, states: dict[str, Any]) -> None:
        for key, callback in self._by_key.items():
            if key in states:
                callback.load_state_dict(states[key])


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _has(callback: object, method: str) -> bool:
    found = getattr(callback, method, None)
    return found is not None and getattr(found, "__func__", None) is not getattr(Callback, method)


def _build(key: str, entry: OwnCallback, job: Job) -> Any:
    make, what = import_own(key, entry.factory, job.run.code), f"{key} is {entry.factory}"
    with explained(TypeError, f"{what}, which does not take its options", "correct them"):
        inspect.signature(make).bind(**entry.options)
    callback = make(**entry.options)
    if not any(_has(callback, hook) for hook in HOOKS):
        raise InputError(f"{what}, which has no hook; give it one of {', '.join(HOOKS)}.")
    if unknown := [name for name in dir(type(callback)) if name.startswith("on_") and name not in HOOKS]:
        raise InputError(f"{what}, whose {unknown[0]} would never be called; the hooks are {', '.join(HOOKS)}.")
    if len({_has(callback, method) for method in _STATE_METHODS}) > 1:
        raise InputError(f"{what}, which has only one of {' and '.join(_STATE_METHODS)}; add the other.")
    return callback
