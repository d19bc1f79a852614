"""Fetches the files of the coming samples into the disk cache, in a process of its own.

Threads will not do: they would hold up the training thread, and the loader's processes are forked.
"""

import logging
import mmap
import multiprocessing
import os
import signal
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from raytrain_jobs.data.cache import Piece, pause_in_writing
from raytrain_jobs.engine.task import Samples

_THREADS = 24
_MOST_SAMPLES_AHEAD = 8192
_MOST_BYTES_IN_FLIGHT = 2**29
SHARE_OF_CACHE = 0.4
"""What is fetched must outlast as much that is being used and as much that is fetched after it."""


@contextmanager
def prefetching(samples: Samples, batches: Iterable[Sequence[int]], local_workers: int) -> Iterator[Callable[[], None]]:
    """Call what it gives for each of these batches that has been loaded. `local_workers` share one cache."""
    if samples.files is None or multiprocessing.current_process().daemon:  # which may start no process
        yield lambda: None
        return
    loaded = memoryview(mmap.mmap(-1, 8)).cast("q")
    fetcher = _Fetcher(samples, loaded, local_workers)
    process = multiprocessing.get_context("fork").Process(target=fetcher.run, args=(batches,), daemon=True)

    def count() -> None:
        loaded[0] += 1

    process.start()
    try:
        yield count
    finally:
        with ExitStack() as stack:
            try:
                with suppress(OSError):
                    stack.enter_context(pause_in_writing())  # so that it leaves no half of a file
            finally:  # also after a Ctrl-C, since it ignores the SIGTERM that it would get at exit
                process.kill()
                process.join()


class _Fetcher:
    """It reports nothing: whatever fails here fails again for the loader, which says so."""

    def __init__(self, samples: Samples, loaded: memoryview, local_workers: int) -> None:
        self._samples, self._loaded, self._local_workers, self._parent = samples, loaded, local_workers, os.getpid()
        self._ahead: OrderedDict[Piece, int] = OrderedDict()
        """With the last batch so far that needs it."""
        self._bytes_ahead = 0
        self._in_flight: deque[tuple[Future[None], int]] = deque()

    def run(self, batches: Iterable[Sequence[int]]) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM):  # the loop needs one more batch before it saves
            signal.signal(stop, signal.SIG_IGN)
        logging.disable()
        with suppress(Exception):
            self._follow(batches, ThreadPoolExecutor(_THREADS))
        while True:
            self._wait()

    def _follow(self, batches: Iterable[Sequence[int]], pool: ThreadPoolExecutor) -> None:
        budget = None
        for number, indices in enumerate(batches):
            while (number - self._loaded[0]) * len(indices) > _MOST_SAMPLES_AHEAD:
                self._wait()
            for piece in self._pieces(indices) if number >= self._loaded[0] else ():
                if budget is None:
                    budget = SHARE_OF_CACHE * piece.room / self._local_workers
                if piece not in self._ahead:
                    if piece.size > budget:
                        continue
                    while not self._has_room(piece, budget):
                        self._wait()
                    self._bytes_ahead += piece.size
                    self._in_flight.append((pool.submit(_fetch, piece), piece.size))
                self._ahead[piece] = number
                self._ahead.move_to_end(piece)

    def _pieces(self, indices: Sequence[int]) -> list[Piece]:
        samples, cache = self._samples, self._samples.cache
        wanted = (index for index in indices if cache is None or index not in cache)
        files = (file for index in wanted if samples.files for file in samples.files(index))
        return [piece for file in files if (piece := getattr(file, "piece", None))]

    def _has_room(self, piece: Piece, budget: float) -> bool:
        while self._ahead and next(iter(self._ahead.values())) < self._loaded[0]:
            self._bytes_ahead -= self._ahead.popitem(last=False)[0].size
        self._in_flight = deque(one for one in self._in_flight if not one[0].done())
        is_busy = len(self._in_flight) >= 2 * _THREADS or sum(s for _, s in self._in_flight) >= _MOST_BYTES_IN_FLIGHT
        return self._bytes_ahead + piece.size <= budget and not is_busy

    def _wait(self) -> None:
        if os.getppid() != self._parent:
            os._exit(0)
        time.sleep(0.01)


def _fetch(piece: Piece) -> None:
    piece.fetch()  # a future would keep the content
