"""One driver at a time in a run folder: a file lock on local storage, and a lease on object storage."""

import contextlib
import fcntl
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.storage.folder import RunFolder

log = logging.getLogger(__name__)
RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
_WAYS_OUT = "wait for it, stop it, or choose another name"


@contextlib.contextmanager
def locked(run: RunFolder, take_over: bool = False) -> Iterator[threading.Event]:
    """Yields an event that is set if another driver takes the run over."""
    taken_over = threading.Event()
    with contextlib.ExitStack() as stack:
        if run.is_local:
            for path in _lock_paths(run):
                stack.enter_context(_file_lock(run, path))
        else:
            stack.enter_context(_lease(run, take_over, taken_over))
        yield taken_over


def has_driver(run: RunFolder) -> bool:
    if not run.is_local:
        return time.time() - _read_lease(run)[1] < EXPIRY_SECONDS
    try:
        with _lock_paths(run)[-1].open("rb") as file:  # reading is enough, also in another user's storage
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock_paths(run: RunFolder) -> list[Path]:
    """Locks and leases lie beside the folder, which --fresh renames. A link also takes the lock of its target."""
    named, real = Path(run.root), Path(os.path.realpath(run.root))
    paths = [named.parent / f".{named.name}.lock"]
    if named.is_symlink():
        beside = real.parent / f".{real.name}.lock"
        paths.append(beside if beside.exists() or os.access(real.parent, os.W_OK) else real / ".lock")
    return paths


def _read_lease(run: RunFolder) -> tuple[str | None, float]:
    """Who holds it, and when it was last renewed."""
    storage, name = run.split()
    try:
        lease = json.loads(storage.read(f".{name}.lease"))
        return lease["holder"], lease["renewed"]
    except (FileNotFoundError, ValueError, KeyError):
        return None, 0.0


def _outlive_holder(run: RunFolder) -> bool:
    """Waits until the lease is released or expires. Returns False as soon as it is renewed."""
    first = latest = _read_lease(run)
    while time.time() - latest[1] < EXPIRY_SECONDS:
        if latest != first:
            return False
        log.warning("Waiting up to %.0f s to see whether this run's last driver is alive.", EXPIRY_SECONDS)
        time.sleep(RENEW_SECONDS / 5)
        latest = _read_lease(run)
    return True


@contextlib.contextmanager
def _file_lock(run: RunFolder, path: Path) -> Iterator[None]:
    """The system releases it when its holder dies, so a killed run can be continued at once."""
    lock = filelock.FileLock(path)
    with writing_storage(run.split()[0]):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            raise InputError(f"{run.location} is being trained by another process; {_WAYS_OUT}.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(run: RunFolder, take_over: bool, taken_over: threading.Event) -> Iterator[None]:
    """Object stores cannot create a file only if it is absent, so a claim is written and then read back."""
    (storage, name), me, released = run.split(), uuid.uuid4().hex, threading.Event()
    file = f".{name}.lease"

    def is_mine() -> bool:
        return _read_lease(run)[0] in (me, None)

    def claim() -> None:
        storage.write_json(file, {"holder": me, "renewed": time.time()})

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):  # the next renewal may get through
                if not is_mine():
                    taken_over.set()
                    return
                claim()

    with writing_storage(storage):
        is_taken = take_over and has_driver(run)
        may_claim = take_over or _outlive_holder(run)
        for _ in range(3 if is_taken else may_claim):  # a live holder's renewal may cross the claim
            claim()
            time.sleep(RENEW_SECONDS * (2 if is_taken else 0.2))  # for that holder to notice, or a rival to write
            if is_mine():
                break
        if not is_mine():
            raise InputError(f"{run.location} is held by another driver; pass --take-over, {_WAYS_OUT}.")
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        with contextlib.suppress(OSError):  # it expires anyway
            if is_mine():
                storage.delete(file)


def writing_storage(storage: RunFolder) -> contextlib.AbstractContextManager[None]:
    return explained(OSError, f"run.storage is {storage.location}, which cannot be written", "choose another")
