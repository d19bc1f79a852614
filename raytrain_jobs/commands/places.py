import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain_jobs.errors import InputError


@contextmanager
def writing_into(out: str | os.PathLike[str]) -> Iterator[Path]:
    if "://" in str(out):
        raise InputError(f"--out is {out}; give a local path.")
    path = Path(out).expanduser().absolute()
    try:
        yield path
    except OSError as error:
        raise InputError(f"Cannot write {path} ({error}); choose a place that can be written.") from error
