"""One driver at a time in a run folder: a file lock on local storage, and a lease on object storage."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from raytrain_jobs.errors import InputError
from raytrain_jobs.runs.folder import RunFolder

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 60.0


@contextlib.contextmanager
def locked(run: RunFolder, take_over: bool = False) -> Iterator[threading.Event]:
    """Yields an event that is set if another driver takes the run over."""
    storage, name = run.split()
    taken_over = threading.Event()
    # Both lie beside the folder, which --fresh renames.
    with _file_lock(run, Path(storage.path(f".{name}.lock"))) if run.is_local else _lease(run, take_over, taken_over):
        yield taken_over


@contextlib.contextmanager
def _file_lock(run: RunFolder, path: Path) -> Iterator[None]:
    """The system releases it when its holder dies, so a killed run can be continued at once."""
    lock = filelock.FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except filelock.Timeout:
        raise InputError(
            f"{run.location} is being trained by another process; wait for it, stop it, or choose another name."
        ) from None
    except OSError as error:
        raise _unwritable(run, error) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(run: RunFolder, take_over: bool, taken_over: threading.Event) -> Iterator[None]:
    """Object stores cannot create a file only if it is absent, so a claim is written and then read back."""
    (storage, name), me, released = run.split(), uuid.uuid4().hex, threading.Event()
    file = f".{name}.lease"

    def holder() -> tuple[str, float]:
        try:
            lease = json.loads(storage.read(file))
            return lease["holder"], time.time() - lease["renewed"]
        except (FileNotFoundError, ValueError, KeyError):
            return me, EXPIRY_SECONDS

    def claim() -> None:
        storage.write_json(file, {"holder": me, "renewed": time.time()})

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):  # the next renewal may get through
                if holder()[0] != me:
                    taken_over.set()
                    return
                claim()

    try:
        is_held = (age := holder()[1]) < EXPIRY_SECONDS
        if not is_held or take_over:
            claim()
            time.sleep(RENEW_SECONDS * (2 if is_held else 0.2))  # for a live holder to notice, or a rival to write
        if holder()[0] != me:
            raise InputError(
                f"{run.location} is held by another driver, last seen {min(age, holder()[1]):.0f} s ago; if that "
                f"one is dead, wait until it has been silent for {EXPIRY_SECONDS:.0f} s, or pass --take-over."
            )
    except OSError as error:
        raise _unwritable(run, error) from error
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with contextlib.suppress(OSError):  # it expires anyway
            if holder()[0] == me:
                storage.delete(file)


def _unwritable(run: RunFolder, error: OSError) -> InputError:
    return InputError(f"run.storage is {run.split()[0].location}, which cannot be written ({error}); choose another.")
