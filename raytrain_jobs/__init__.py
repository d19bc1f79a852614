"""Vision training jobs on Ray Train, from one job file.

The public interface is the names in `__all__`, those of `extend`, and each task's `train_loop_per_worker`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.version import __version__

if TYPE_CHECKING:
    from raytrain_jobs.commands.check import check
    from raytrain_jobs.commands.demo import demo
    from raytrain_jobs.commands.drill import drill
    from raytrain_jobs.commands.eval import eval
    from raytrain_jobs.commands.export import export
    from raytrain_jobs.commands.init import init
    from raytrain_jobs.commands.load import load
    from raytrain_jobs.commands.predict import predict
    from raytrain_jobs.commands.report import report
    from raytrain_jobs.commands.runs import runs
    from raytrain_jobs.commands.submit import submit
    from raytrain_jobs.commands.train import train
    from raytrain_jobs.commands.tune import tune

__all__ = [
    "InputError",
    "RunError",
    "RunStopped",
    "__version__",
    "check",
    "demo",
    "drill",
    "eval",
    "export",
    "init",
    "load",
    "predict",
    "report",
    "runs",
    "submit",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    # Commands load on first use, so that `--help` does not wait for torch.
    if name in __all__:
        return getattr(import_module(f"raytrain_jobs.commands.{name}"), name)
    raise AttributeError(f"module 'raytrain_jobs' has no attribute {name!r}")
