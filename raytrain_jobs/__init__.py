"""Vision training jobs on Ray Train, from one job file.

The public interface is the names in `__all__`, those of `extend`, and each task's `train_loop_per_worker`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.version import __version__

if TYPE_CHECKING:
    from raytrain_jobs.commands.cross_validation import cross_validate
    from raytrain_jobs.commands.demo import demo
    from raytrain_jobs.commands.doctor import doctor
    from raytrain_jobs.commands.drill import drill
    from raytrain_jobs.commands.predicting import predict
    from raytrain_jobs.commands.preparing import check, init
    from raytrain_jobs.commands.runs import report, runs
    from raytrain_jobs.commands.scoring import eval
    from raytrain_jobs.commands.submit import submit
    from raytrain_jobs.commands.submitted import fetch, logs, status, stop
    from raytrain_jobs.commands.trained_models import export, load
    from raytrain_jobs.commands.training import train
    from raytrain_jobs.commands.tune import tune
    from raytrain_jobs.commands.view import view

__all__ = ["InputError", "RunError", "RunStopped", "__version__", "load"]
__all__ += ["check", "demo", "drill", "eval", "export", "init", "predict", "report", "runs", "submit", "train", "tune"]
__all__ += ["cross_validate", "doctor", "fetch", "logs", "status", "stop", "view"]

_MODULES = {
    "preparing": ("init", "check"),
    "training": ("train",),
    "demo": ("demo",),
    "drill": ("drill",),
    "scoring": ("eval",),
    "predicting": ("predict",),
    "trained_models": ("export", "load"),
    "cross_validation": ("cross_validate",),
    "doctor": ("doctor",),
    "runs": ("runs", "report"),
    "submit": ("submit",),
    "submitted": ("status", "logs", "stop", "fetch"),
    "tune": ("tune",),
    "view": ("view",),
}


def __getattr__(name: str) -> object:
    # Commands load on first use, so that `--help` does not wait for torch.
    for module in (module for module, commands in _MODULES.items() if name in commands):
        return getattr(import_module(f"raytrain_jobs.commands.{module}"), name)
    raise AttributeError(f"module 'raytrain_jobs' has no attribute {name!r}")
