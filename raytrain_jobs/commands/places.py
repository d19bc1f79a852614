import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime.faults import is_lost_machine, own_frame


@contextmanager
def writing_into(out: str | os.PathLike[str]) -> Iterator[Path]:
    if "://" in str(out):
        raise InputError(f"--out is {out}; give a local path.")
    path = Path(os.path.expanduser(out)).absolute()  # noqa: PTH111 (never raises)
    try:
        yield path
    except OSError as error:
        if own_frame(error) or is_lost_machine(error):
            raise
        raise InputError(f"Cannot write {path} ({error}); choose a place that can be written.") from error
