"""Temporary folders. tempfile's would stay for ever after a kill, and one of ours can hold a whole checkpoint."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "raytrain-jobs-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Its process holds a lock on a file beside it."""
    remove_abandoned()
    descriptor, name = tempfile.mkstemp(".lock", _PREFIX)
    with os.fdopen(descriptor, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.fstat(descriptor).st_nlink:  # another process took it for abandoned
            with scratch_folder() as another:
                yield another
            return
        try:
            (folder := Path(name).with_suffix("")).mkdir(0o700)
            yield folder
        finally:
            _remove(Path(name))


def remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.lock"):
        with suppress(OSError):
            if path.lstat().st_uid == os.getuid():
                with path.open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path)


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)
