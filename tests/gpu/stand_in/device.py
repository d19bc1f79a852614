"""The stand-in's state: its counts, memory and streams."""

import os
import sys
import time
import weakref
from collections import Counter
from contextlib import contextmanager

import torch

CUDA = torch.device("cuda", 0)
TOTAL_BYTES = 2**30


class Stream:
    """Work is done at once. What is checked is the order that a real stream would need."""

    def __init__(self, device=None):
        self.copies = 0
        self.waited_for = Counter()
        """By other stream: how many of its copies are known to be done."""

    def is_capturing(self):
        return False

    def record_event(self):
        return Event().record(self)

    def wait_event(self, event):
        self.waited_for[event.stream] = max(self.waited_for[event.stream], event.copies)


class Event:
    def __init__(self, enable_timing=False):
        self.stream = self.copies = self.time = self.waits = None

    def record(self, stream=None):
        self.stream = stream or gpu.stream
        self.copies, self.time, self.waits = self.stream.copies, time.perf_counter(), gpu.waits.total()
        return self

    def elapsed_time(self, end):
        if gpu.waits.total() == end.waits:
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (end.time - self.time)


class Gpu:
    def __init__(self):
        self.stream = self.default_stream = Stream()
        self.process = os.getpid()
        self.limit_bytes = TOTAL_BYTES
        self.used_bytes = self.peak_bytes = 0
        self._storages = set()
        self.reset_counts()

    def reset_counts(self):
        self.waits = Counter()
        """Host syncs, by the place in the package that caused them."""
        self.tf32 = Counter()
        """Products and convolutions that were rounded to TF32, by place."""
        self.copied_bytes = Counter()
        """To the device: `overlapped` with compute, or `in line` with it."""

    def wait(self):
        self.waits[place_in_package()] += 1

    def allocate(self, storage):
        if id(storage) in self._storages:
            return
        size = storage.nbytes()
        if self.used_bytes + size > self.limit_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._storages.add(id(storage))
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        weakref.finalize(storage, self._free, id(storage), size)

    def _free(self, key, size):
        self._storages.discard(key)
        self.used_bytes -= size

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before


def place_in_package():
    """The innermost caller, as `tasks/rendering/views.py:to_body`."""
    frame = sys._getframe()
    while frame and "/raytrain_jobs/" not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame is None:
        return "elsewhere"
    return f"{frame.f_code.co_filename.rpartition('/raytrain_jobs/')[2]}:{frame.f_code.co_name}"


gpu = Gpu()
