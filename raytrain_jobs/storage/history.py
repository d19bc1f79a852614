"""The run's history: Parquet rows, preview pictures and their TensorBoard copies."""

import contextlib
import io
import logging
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from torch import Tensor

from raytrain_jobs.run_files import METRICS, PREVIEWS, TENSORBOARD
from raytrain_jobs.storage.folder import RunFolder, cut_to_bytes, unique_stamp
from raytrain_jobs.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_COLUMNS = {"step": pa.int64(), "split": pa.string(), "name": pa.string(), "value": pa.float64()}
_SCHEMA = pa.schema(_COLUMNS | {"time": pa.timestamp("ms", tz="UTC")})
_LONGEST_STEM_BYTES = 240
_STEP = re.compile(r"/step-(\d+)")


class History:
    """Appends to a run's history after `step`, dropping what an earlier start wrote beyond it.

    A Parquet part is named for its last step. Flushing before every checkpoint means that no part
    straddles one, so dropping whole parts leaves each step in the history once.
    """

    def __init__(self, run: RunFolder, step: int, with_tensorboard: bool) -> None:
        self._run = run
        self._rows: list[dict[str, Any]] = []
        for name in run.list(METRICS) + run.list(PREVIEWS):
            if (match := _STEP.search(name)) and int(match[1]) > step:
                run.delete(name)
        self._board = _EventFiles(run, step) if with_tensorboard else None

    def add(self, step: int, split: str, values: Mapping[str, float]) -> None:
        now, values = int(time.time() * 1000), {_as_utf8(name): value for name, value in values.items()}
        for name, value in values.items():
            self._rows.append({"step": step, "split": split, "name": name, "value": value, "time": now})
        if self._board:
            self._board.add_scalars(step, {f"{split}/{name}": value for name, value in values.items()})

    def add_picture(self, step: int, split: str, name: str, picture: Tensor) -> None:
        """`picture` is uint8 [3, H, W]. Those of validations and callbacks also become files."""
        if self._board:
            self._board.add_picture(step, _as_utf8(f"{split}/{name}"), _pixels(picture))
        if split != "train":
            write_picture(self._run, f"{PREVIEWS}/step-{step:08d}", name, picture)

    def flush(self) -> None:
        for name, content in self.take_files().items():
            self._run.write(name, content)

    def take_files(self) -> dict[str, bytes]:
        """What `flush` would write, by path. The caller must write it."""
        files = {}
        if self._rows:
            part = io.BytesIO()
            pq.write_table(pa.Table.from_pylist(self._rows, _SCHEMA), part)
            last = self._rows[-1]  # a validation that is repeated replaces its own part
            files[f"{METRICS}/step-{last['step']:08d}-{last['split']}.parquet"] = part.getvalue()
            self._rows = []
        return files | (self._board.take_files() if self._board else {})

    def close(self) -> None:
        if self._board:
            self._board.close()


def _pixels(picture: Tensor) -> np.ndarray:
    return picture.permute(1, 2, 0).cpu().numpy()


def _as_utf8(name: str) -> str:
    """A file's name need not be, and Arrow and TensorBoard take nothing else."""
    return name.encode(errors="backslashreplace").decode()


def write_picture(run: RunFolder, folder: str, sample: str, picture: Tensor) -> str:
    stem = re.sub(r"[\0\ud800-\udfff]", "_", sample.replace("/", "__").lstrip("."))
    if stem != sample.replace("/", "__") or len(stem.encode()) > _LONGEST_STEM_BYTES:
        # The end of a path tells most, and the checksum keeps two samples apart.
        ending = cut_to_bytes(stem[::-1], _LONGEST_STEM_BYTES - 9)[::-1].lstrip(".")
        stem = f"{ending}-{zlib.crc32(_as_utf8(sample).encode()):08x}"
    Image.fromarray(_pixels(picture)).save(png := io.BytesIO(), "PNG", compress_level=1)
    run.write(name := f"{folder}/{stem}.png", png.getvalue())
    return name


def history_parts(run: RunFolder, after: int = -1) -> Iterator[pa.Table]:
    """The parts that reach beyond a step, in order. A long run's history is never in memory whole."""
    for name in run.list(METRICS):
        if (match := _STEP.search(name)) and int(match[1]) > after:
            try:
                yield pq.ParquetFile(pa.BufferReader(run.read(name))).read(use_threads=False)
            except FileNotFoundError:  # a restart has just dropped it
                pass
            except pa.ArrowException:
                log.warning("%s is damaged, so the history lacks its rows.", run.path(name))


def read_history(run: RunFolder, after: int = -1) -> Iterator[dict[str, Any]]:
    """The rows beyond a step, in order."""
    for part in history_parts(run, after):
        for rows in part.to_batches(1000):
            yield from (row for row in rows.to_pylist() if row["step"] > after)


def latest_previews(run: RunFolder) -> list[str]:
    steps = run.list(PREVIEWS)
    return run.list(steps[-1]) if steps else []


class _EventFiles:
    """TensorBoard's log from `step` on; it hides what earlier files hold beyond that step.

    SummaryWriter will not do: on a full disk its thread dies, and then it blocks the loop.
    """

    def __init__(self, run: RunFolder, step: int) -> None:
        self._staging = None if run.is_local else contextlib.ExitStack()
        self._folder = self._staging.enter_context(scratch_folder()) if self._staging else Path(run.path(TENSORBOARD))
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

    def take_files(self) -> dict[str, bytes]:
        self._writer.flush()
        if not (self._staging and self._has_news):
            return {}
        # An object cannot be appended to, so each upload is a file of its own.
        files = {f"{TENSORBOARD}/{self._path.name}": self._path.read_bytes()}
        self._writer.close()
        self._path.unlink()
        self._start_file()
        return files

    def close(self) -> None:
        with contextlib.suppress(OSError):  # all that a checkpoint covers is flushed
            self._writer.close()
        if self._staging:
            self._staging.close()

    def _write(self, **content: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **content).SerializeToString())
        self._has_news = True
