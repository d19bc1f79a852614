"""The run's history: Parquet rows, preview pictures and their TensorBoard copies."""

import io
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torch import Tensor

from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.trackers.base import Tracker
from raytrain_jobs.storage.trackers.tensorboard import Board

_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("split", pa.string()),
        ("name", pa.string()),
        ("value", pa.float64()),
        ("time", pa.timestamp("ms", tz="UTC")),
    ]
)
VALIDATION_FILE = "validation/summary.json"
_STEP = re.compile(r"/step-(\d+)")


class History:
    """Appends to a run's history after `step`, dropping what an earlier start wrote beyond it.

    A Parquet part is named for its last step. Flushing before every checkpoint means that no part
    straddles one, so dropping whole parts leaves each step in the history once.
    """

    def __init__(self, run: RunFolder, step: int, with_tensorboard: bool) -> None:
        self._run = run
        self._rows: list[dict[str, Any]] = []
        for name in run.list("metrics") + run.list("previews"):
            if (match := _STEP.search(name)) and int(match[1]) > step:
                run.delete(name)
        self._board = Board(run, step) if with_tensorboard else Tracker()

    def add(self, step: int, split: str, values: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in values.items():
            self._rows.append({"step": step, "split": split, "name": name, "value": value, "time": now})
        self._board.add_scalars(step, {f"{split}/{name}": value for name, value in values.items()})

    def add_picture(self, step: int, split: str, name: str, picture: Tensor) -> None:
        """`picture` is uint8 [3, H, W]. Validation pictures also become files."""
        self._board.add_picture(step, f"{split}/{name}", _pixels(picture))
        if split == "val":
            write_picture(self._run, f"previews/step-{step:08d}", name, picture)

    def flush(self) -> None:
        if self._rows:
            part = io.BytesIO()
            pq.write_table(pa.Table.from_pylist(self._rows, _SCHEMA), part)
            last = self._rows[-1]  # a validation that is repeated replaces its own part
            self._run.write(f"metrics/step-{last['step']:08d}-{last['split']}.parquet", part.getvalue())
            self._rows = []
        self._board.flush()

    def close(self) -> None:
        self._board.close()


def _pixels(picture: Tensor) -> np.ndarray:
    return picture.permute(1, 2, 0).cpu().numpy()


def write_picture(run: RunFolder, folder: str, sample: str, picture: Tensor) -> str:
    png, name = io.BytesIO(), f"{folder}/{sample.replace('/', '__').lstrip('.')[-180:]}.png"
    Image.fromarray(_pixels(picture)).save(png, "PNG", compress_level=1)
    run.write(name, png.getvalue())
    return name


def write_validation(run: RunFolder, details: dict[str, Any], worst: Mapping[str, Tensor]) -> None:
    """What a report shows of the best validation, so that it needs neither the data nor the model."""
    files = {sample: write_picture(run, "validation", sample, picture) for sample, picture in worst.items()}
    run.write_json(VALIDATION_FILE, details | {"worst": files})
    for name in set(run.list("validation")) - {VALIDATION_FILE, *files.values()}:
        run.delete(name)


def read_history(run: RunFolder, after: int = -1) -> list[dict[str, Any]]:
    """The rows beyond a step, in order."""
    rows = []
    for name in run.list("metrics"):
        if (match := _STEP.search(name)) and int(match[1]) > after:
            with suppress(FileNotFoundError):  # a restart has just dropped it
                rows += pq.ParquetFile(pa.BufferReader(run.read(name))).read().to_pylist()
    return sorted((row for row in rows if row["step"] > after), key=lambda row: row["step"])


def latest_previews(run: RunFolder) -> list[str]:
    steps = run.list("previews")
    return run.list(steps[-1]) if steps else []
