"""The errors that users see. Each message names what is wrong and the fix."""

from collections.abc import Sequence


class InputError(Exception):
    """A mistake in the job, the data or the arguments."""

    exit_code = 2


class RunError(Exception):
    """A run that began and could not finish."""

    exit_code = 1


class RunStopped(RunError):
    """A run that was told to stop, by Ctrl-C or SIGTERM. The same call continues it."""

    exit_code = 130


class PassingError(RunError):
    """A fault of the machines, not of the job: the same call may well get further."""


def name_some(names: Sequence[object], most: int = 5) -> str:
    """The first few of a list that may be long, for a message."""
    shown = ", ".join(str(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
