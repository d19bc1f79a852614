"""`data.skip_faulty`: leaving out the samples that have a fault, and saying which."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from raytrain_jobs.data.validation import DataReport, Finding, checking, collecting, current_report, fault, warn
from raytrain_jobs.errors import InputError

_MOST_SHARE = 0.1


@contextmanager
def sparing_samples(is_on: bool) -> Iterator[None]:
    """For reading a layout. If it is on, the faults of single samples are passed over: `faulty_samples` lists them."""
    if not is_on:
        yield
        return
    outer = current_report()
    with collecting() as found:
        yield
    outer.warnings += found.warnings
    outer.assumptions += [text for text in found.assumptions if text not in outer.assumptions]
    for one in found.faults:
        if one not in found.samples:
            fault(one.file, one.message)


def faulty_samples(root: object, examine: Callable[[], Mapping[str, Collection[object]]]) -> list[str]:
    """The names of the samples to leave out. The report gets their faults.

    `examine` reads and checks all the data without skipping, and returns each sample's own files by its name.
    """
    files: Mapping[str, Collection[object]] = {}
    with _quiet(), collecting() as found, checking(root):
        files = examine()
    owners: dict[str, set[str]] = {}
    for name, of_sample in files.items():
        for file in (name, *of_sample):
            owners.setdefault(str(file), set()).add(name)
    # A sample that its reader could not even list has no name but its file's.
    skipped = sorted(
        {Finding(name, one.message) for one, file in found.samples.items() for name in owners.get(file, [file])}
    )
    names = sorted({one.file for one in skipped})
    total = len(files.keys() | names)
    if len(names) > _MOST_SHARE * total:
        problem = f"{len(names)} of {total} samples are faulty, and data.skip_faulty leaves out a tenth at most"
        raise InputError(f"{problem}; mend them:\n{DataReport(skipped).as_error()}")
    warn("Left out as faulty (data.skip_faulty)", names)
    current_report().skipped += skipped
    return [name for name in names if name in files]


@contextmanager
def _quiet() -> Iterator[None]:
    """The reading proper says the rest again."""
    logger = logging.getLogger(warn.__module__)
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
