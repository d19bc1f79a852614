"""Each fault is a function of a start in progress. It returns whether it found anything to strike."""

import os
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from shutil import disk_usage
from typing import Any

from benchmarks.soak.start import Start
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.weights import newest_checkpoint

Fault = Callable[[Start, random.Random], bool]
_MOST_DISK_BYTES = 2**30


def signal_to(whom: str, number: signal.Signals) -> Fault:
    def send(start: Start, draw: random.Random) -> bool:
        with suppress(ProcessLookupError, IndexError):
            os.kill(start.driver.pid if whom == "driver" else draw.choice(start.workers()), number)
            return True
        return False

    return send


def full_disk(folder: Path) -> Fault:
    """Until the start has ended."""
    if disk_usage(folder).total > _MOST_DISK_BYTES:
        raise SystemExit(f"{folder} is on a disk of more than 1 GB; mount a small tmpfs for --small-disk.")

    def fill(start: Start, draw: random.Random) -> bool:
        with (folder / "filler").open("wb", buffering=0) as filler:
            while start.driver.is_alive():  # pruning a checkpoint makes room
                with suppress(OSError):
                    os.posix_fallocate(filler.fileno(), filler.seek(0, os.SEEK_END), disk_usage(folder).free)
                time.sleep(0.002)
        (folder / "filler").unlink()
        return start.driver.exitcode != 0

    return fill


def bad_store(server: Any, stalls: bool) -> Fault:
    def disturb(start: Start, draw: random.Random) -> bool:
        before, until = len(server.requests), time.monotonic() + draw.uniform(0.2, 1.5)
        if stalls:
            server.before_answer = lambda *request: time.sleep(max(0, until - time.monotonic()))
        server.is_down = not stalls
        time.sleep(max(0, until - time.monotonic()))
        server.is_down = False
        return len(server.requests) > before

    return disturb


def damage_checkpoint(run: RunFolder, draw: random.Random) -> bool:
    """Between two starts: one of its files is lost, cut short, or has a wrong byte."""
    if (name := newest_checkpoint(run)[0]) is None:
        return False
    content = run.read(file := draw.choice(run.list(name)))
    place = draw.randrange(len(content) - 2)
    if damaged := draw.choice(
        [b"", content[:place], content[:place] + bytes([content[place] ^ 128]) + content[place + 1 :]]
    ):
        run.write(file, damaged)
    else:
        run.delete(file)
    return True
