"""One driver at a time in a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from raytrain_jobs.errors import InputError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its holder dies, so a killed run can be continued at once."""
    # Beside the folder, which --fresh renames.
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except filelock.Timeout:
        raise InputError(
            f"{folder} is being trained by another process; wait for it, stop it, or choose another name."
        ) from None
    except OSError as error:
        raise InputError(
            f"run.storage is {folder.parent}, which cannot be written ({error.strerror}); choose another folder."
        ) from error
    try:
        yield
    finally:
        lock.release()
