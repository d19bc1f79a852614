"""Data validation: what readers find wrong. While a report is collected, one file's fault does not hide the next.

The report is a context variable, so that it also reaches what a user's task calls, such as `find_images`.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from raytrain_jobs.errors import InputError, name_some

log = logging.getLogger(__name__)
_FAULTS_SHOWN = 10


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    message: str


@dataclass
class DataReport:
    faults: list[Finding] = field(default_factory=list)
    """These stop a run."""
    warnings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    samples: dict[Finding, str] = field(default_factory=dict)
    """For a fault that spoils only one sample: a file of that sample alone, or its name."""
    skipped: list[Finding] = field(default_factory=list)
    """The faults of the samples that `data.skip_faulty` leaves out, each under its sample."""

    def as_error(self) -> InputError:
        messages = list(dict.fromkeys(fault.message for fault in self.faults))
        if len(messages) > _FAULTS_SHOWN:
            messages[_FAULTS_SHOWN:] = [f"{len(messages) - _FAULTS_SHOWN} more; `raytrain-jobs check` lists them all."]
        return InputError("\n".join(messages))


_report: ContextVar[DataReport | None] = ContextVar("data_report", default=None)


@contextmanager
def collecting() -> Iterator[DataReport]:
    token = _report.set(found := DataReport())
    try:
        yield found
    finally:
        _report.reset(token)


def current_report() -> DataReport:
    """Outside `collecting`, one that nobody reads."""
    return _report.get() or DataReport()


def fault(file: object, message: str, sample: object = None) -> None:
    """`message` names the file and the fix. With a `sample`, `data.skip_faulty` may leave that out instead."""
    if (found := _report.get()) is None:
        raise InputError(message)
    found.faults.append(Finding(str(file), message))
    if sample is not None:
        found.samples[found.faults[-1]] = str(sample)


@contextmanager
def checking(file: object, sample: object = None) -> Iterator[None]:
    """An InputError inside is a fault of this file."""
    try:
        yield
    except InputError as error:
        if _report.get() is None:
            raise
        fault(file, str(error), sample)


def warn(problem: str, files: Sequence[object]) -> None:
    """Says nothing if there are no files."""
    if files:
        log.warning("%s: %s.", problem, name_some([getattr(file, "name", file) for file in files]))
    if found := _report.get():
        found.warnings += [Finding(str(file), f"{problem}.") for file in files]


def assume(text: str) -> None:
    log.info("%s", text)
    if (found := _report.get()) and text not in found.assumptions:
        found.assumptions.append(text)
