"""The errors that users see. Each message names what is wrong and the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class InputError(Exception):
    """A mistake in the job, the data or the arguments."""

    exit_code = 2


class RunError(Exception):
    """A run that began and could not finish."""

    exit_code = 1


class RunStopped(RunError):
    """A run that was told to stop, by Ctrl-C or SIGTERM. The same call continues it."""

    exit_code = 130


class TransientError(RunError):
    """A fault of the machines, not of the job: the same call is worth a retry."""


class QueueTimeout(TransientError):
    """A busy cluster has not given the workers in time."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} The same command tries again; a larger run.queue_timeout waits longer.")
        self.problem = problem


@contextmanager
def explained(kinds: type[Exception] | tuple[type[Exception], ...], problem: str, fix: str) -> Iterator[None]:
    """An exception of these kinds becomes the InputError "problem (its cause); fix."."""
    try:
        yield
    except kinds as error:
        raise InputError(f"{problem} ({repr(error) if isinstance(error, KeyError) else error}); {fix}.") from error


def name_some(names: Sequence[object], most: int = 5) -> str:
    """The first few of a list that may be long, for a message."""
    shown = ", ".join(str(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
