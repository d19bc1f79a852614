"""The optimiser of `optimizer.factory`: what it must be, and its state, which may hold anything."""

import copy
import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.optimization import DEFAULT_LR
from raytrain_jobs.errors import InputError

Groups = list[dict[str, Any]]


def with_a_rate(job: Job, usual: float = DEFAULT_LR) -> Job:
    """So that a factory may read `job.optimizer.lr`, also where the job has none."""
    return job.with_values({"optimizer.lr": job.optimizer.lr or usual})


def build_own_optimizer(job: Job, groups: Groups) -> Optimizer:
    given = {parameter for group in groups for parameter in group["params"]}
    asked = {(key, group[key]) for group in groups for key in ("lr", "weight_decay") if group.get(key)}
    optimizer = with_a_rate(job).call_factory("optimizer.factory", groups)
    what = f"The function of optimizer.factory returns a {type(optimizer).__name__}"
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"{what}; return a torch.optim.Optimizer, as in torch.optim.RMSprop(groups).")
    if (closure := inspect.signature(optimizer.step).parameters.get("closure")) and closure.default is closure.empty:
        raise InputError(f"{what}, which repeats the forward pass through a closure; use an optimiser that does not.")
    if given != {parameter for group in optimizer.param_groups for parameter in group["params"]}:
        fix = "give it all of them and no others, and freeze with requires_grad what must not be trained"
        raise InputError(f"{what} with other parameters than those of its `groups`; {fix}.")
    if job.optimizer.weight_decay and "weight_decay" not in optimizer.defaults:
        raise InputError(f"{what}, which has no weight decay; remove optimizer.weight_decay.")
    if not optimizer.param_groups[0].get("lr"):
        raise InputError(f"{what} without a learning rate; give it one, or set optimizer.lr.")
    if any("group" not in group for group in optimizer.param_groups):
        for key, value in sorted(asked):
            if not any(math.isclose(group.get(key, 0), value, rel_tol=1e-6) for group in optimizer.param_groups):
                fix = "when you split a group, keep its settings, as in {**group, 'params': some}"
                raise InputError(f"{what} in which no group has the job's {key} of {value:g}; {fix}.")
    lr = job.optimizer.lr or float(optimizer.param_groups[0]["lr"])
    for group in optimizer.param_groups:  # the factory may have split the groups, or changed their rates
        group.setdefault("group", "")
        group["lr_ratio"] = float(group["lr"]) / lr
    return optimizer


def group_settings(optimizer: Optimizer) -> Groups:
    return [copy.deepcopy({k: v for k, v in group.items() if k != "params"}) for group in optimizer.param_groups]


def changed_settings(groups: Groups, as_built: Groups) -> Groups:
    """Some optimisers keep state in their groups. The rest follows the job, which `train.changes` may change."""
    return [
        {key: value for key, value in group.items() if key != "params" and not _is_same(value, built.get(key, ...))}
        for group, built in zip(groups, as_built, strict=True)
    ]


def _is_same(value: object, other: object) -> bool:
    if isinstance(value, list | tuple) and isinstance(other, list | tuple):
        return len(value) == len(other) and all(map(_is_same, value, other))
    return type(value) is type(other) and (value == other) is True


def carry_own_state(old: Optimizer, new: Optimizer) -> None:
    """What belongs to no parameter, and the state of those that are still trained. It empties `old`."""
    state = dict(old.state)
    old.state.clear()  # torch cannot list the state of parameters that have been replaced
    if further := {key: value for key, value in old.state_dict().items() if key not in ("state", "param_groups")}:
        new.load_state_dict(new.state_dict() | further)
    trained = {parameter for group in new.param_groups for parameter in group["params"]}
    new.state.update({key: value for key, value in state.items() if not isinstance(key, Tensor) or key in trained})


def with_settings(groups: Groups, changed: Groups) -> Groups:
    if len(groups) != len(changed):
        counts = f"{len(groups)} parameter groups, and had {len(changed)} when the run was saved"
        raise InputError(f"The optimiser has {counts}; undo that change, or pass --fresh.")
    return [now | settings for now, settings in zip(groups, changed, strict=True)]


def own_state(optimizer: Optimizer, as_built: Groups) -> dict[str, Any]:
    state = optimizer.state_dict()
    return state | {"param_groups": changed_settings(state["param_groups"], as_built)}


def load_own_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    merged = with_settings(optimizer.state_dict()["param_groups"], saved["param_groups"])
    optimizer.load_state_dict(saved | {"param_groups": merged})
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, parameter in enumerate(parameters):
        if parameter in optimizer.state and number in saved.get("state", ()):
            optimizer.state[parameter] = _as_saved(optimizer.state[parameter], saved["state"][number], parameter)


def _as_saved(loaded: Any, saved: Any, parameter: Tensor) -> Any:
    """Torch's loading picks the devices well, but gives every tensor its parameter's type, and garbles text."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        like = parameter if saved.shape == parameter.shape else saved  # kernels may need the parameter's layout
        return torch.empty_like(like, dtype=saved.dtype, device=loaded.device).copy_(saved)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return loaded | {key: _as_saved(loaded[key], saved[key], parameter) for key in saved if key in loaded}
    if isinstance(saved, list | tuple) and isinstance(loaded, list | tuple):
        return type(saved)(_as_saved(one, other, parameter) for one, other in zip(loaded, saved, strict=True))
    return saved if type(saved) is type(loaded) else loaded
