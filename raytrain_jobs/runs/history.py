"""The run's history: Parquet rows, preview pictures and their TensorBoard copies."""

import io
import re
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torch import Tensor

from raytrain_jobs.runs.folder import RunFolder
from raytrain_jobs.runs.tensorboard import Board

_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("split", pa.string()),
        ("name", pa.string()),
        ("value", pa.float64()),
        ("time", pa.timestamp("ms", tz="UTC")),
    ]
)
_STEP = re.compile(r"/step-(\d+)")


class History:
    """Appends to a run's history after `step`, dropping what an earlier start wrote beyond it.

    A Parquet part is named for its last step. Flushing before every checkpoint means that no part
    straddles one, so dropping whole parts leaves each step in the history once.
    """

    def __init__(self, run: RunFolder, step: int) -> None:
        self._run = run
        self._rows: list[dict[str, Any]] = []
        for name in run.list("metrics") + run.list("previews"):
            if (match := _STEP.search(name)) and int(match[1]) > step:
                run.delete(name)
        self._board = Board(run, step)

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


def write_picture(run: RunFolder, folder: str, sample: str, picture: Tensor) -> None:
    png = io.BytesIO()
    Image.fromarray(_pixels(picture)).save(png, "PNG", compress_level=1)
    run.write(f"{folder}/{sample.replace('/', '__').lstrip('.')[-180:]}.png", png.getvalue())


def latest_previews(run: RunFolder) -> list[str]:
    steps = run.list("previews")
    return run.list(steps[-1]) if steps else []
