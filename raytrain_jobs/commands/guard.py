"""What every command shares: it ends with one of the three public errors, and SIGTERM is Ctrl-C."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.runtime.faults import describe, is_lost_machine, own_frame
from raytrain_jobs.runtime.stopping import sigterm_as_ctrl_c

P = ParamSpec("P")
R = TypeVar("R")


def command(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def guarded(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            with sigterm_as_ctrl_c():
                return function(*arguments, **options)
        except (InputError, RunError):
            raise
        except Exception as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:  # the call has the wrong arguments
                raise
            if own_frame(error) and not is_lost_machine(error):
                raise InputError(f"Your own code failed: {describe(error)}") from error
            if isinstance(error, OSError) and not is_lost_machine(error):
                raise InputError(f"{error}; check that path, and your access to it.") from error
            raise RunError(describe(error)) from error

    return guarded
