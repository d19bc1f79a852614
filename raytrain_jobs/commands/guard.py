"""What every command shares: it ends with one of the three public errors, and SIGTERM is Ctrl-C."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from raytrain_jobs.errors import InputError, RunError, explained
from raytrain_jobs.runtime.faults import describe, is_lost_machine, own_frame
from raytrain_jobs.runtime.process import sigterm_as_ctrl_c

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


def reading(what: object) -> AbstractContextManager[None]:
    return explained(OSError, f"Cannot read {what}", "check the path and your access to it")


@contextmanager
def writing_into(out: str | os.PathLike[str], takes_bucket: bool = False) -> Iterator[Path]:
    """The path that it gives is of no use for a bucket."""
    if (is_bucket := "://" in str(out)) and not takes_bucket:
        raise InputError(f"--out is {out}; give a local path.")
    path = Path(os.path.expanduser(out)).absolute()  # noqa: PTH111 (never raises)
    try:
        yield path
    except OSError as error:
        if own_frame(error) or is_lost_machine(error):
            raise
        place = out if is_bucket else path
        raise InputError(f"Cannot write {place} ({error}); choose a place that can be written.") from error
