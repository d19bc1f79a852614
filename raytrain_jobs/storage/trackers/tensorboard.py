"""TensorBoard's event files. SummaryWriter's thread would die on a full disk and then block the loop."""

import contextlib
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.storage.trackers.base import Tracker

_FOLDER = "logs/tensorboard"


class Board(Tracker):
    """Continues after `step`; TensorBoard hides what earlier files hold beyond it."""

    def __init__(self, run: RunFolder, step: int) -> None:
        self._run = run
        self._staging = None if run.is_local else tempfile.TemporaryDirectory()
        self._folder = Path(self._staging.name if self._staging else run.path(_FOLDER))
        self._folder.mkdir(parents=True, exist_ok=True)
        self._start_file()
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def _start_file(self) -> None:
        self._path = self._folder / f"events.out.tfevents.{unique_stamp()}"
        self._writer = RecordWriter(str(self._path))
        self._write(file_version="brain.Event:2")
        self._has_news = False

    def add_scalars(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._write(step=step, summary=summary.scalar(tag, value))
        self._writer.flush()

    def add_picture(self, step: int, tag: str, pixels: np.ndarray) -> None:
        self._write(step=step, summary=summary.image(tag, pixels, dataformats="HWC"))

    def flush(self) -> None:
        self._writer.flush()
        if self._staging and self._has_news:  # an object cannot be appended to, so each upload is a file of its own
            self._run.write(f"{_FOLDER}/{self._path.name}", self._path.read_bytes())
            self._writer.close()
            self._path.unlink()
            self._start_file()

    def close(self, state: str = "finished") -> None:
        with contextlib.suppress(OSError):  # all that a checkpoint covers is flushed
            self._writer.close()

    def _write(self, **content: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **content).SerializeToString())
        self._has_news = True
