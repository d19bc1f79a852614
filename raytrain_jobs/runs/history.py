"""The run's history: Parquet rows, preview pictures and their TensorBoard copies."""

import io
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tensorboardX import SummaryWriter
from torch import Tensor

from raytrain_jobs.runs.folder import RunFolder, unique_stamp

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
_TENSORBOARD = "logs/tensorboard"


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
        self._staging = None if run.is_local else tempfile.TemporaryDirectory()
        self._board = SummaryWriter(
            self._staging.name if self._staging else run.path(_TENSORBOARD),
            purge_step=step + 1,
            filename_suffix=f".{unique_stamp()}",
        )

    def add(self, step: int, split: str, values: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in values.items():
            self._rows.append({"step": step, "split": split, "name": name, "value": value, "time": now})
            self._board.add_scalar(f"{split}/{name}", value, step)

    def add_picture(self, step: int, split: str, name: str, picture: Tensor) -> None:
        """`picture` is uint8 [3, H, W]. Validation pictures also become files."""
        pixels = picture.permute(1, 2, 0).cpu().numpy()
        self._board.add_image(f"{split}/{name}", pixels, step, dataformats="HWC")
        if split == "val":
            png = io.BytesIO()
            Image.fromarray(pixels).save(png, "PNG", compress_level=1)
            self._run.write(f"previews/step-{step:08d}/{name.replace('/', '__')}.png", png.getvalue())

    def flush(self) -> None:
        if self._rows:
            part = io.BytesIO()
            pq.write_table(pa.Table.from_pylist(self._rows, _SCHEMA), part)
            self._run.write(f"metrics/step-{self._rows[-1]['step']:08d}.parquet", part.getvalue())
            self._rows = []
        self._board.flush()
        self._upload_board()

    def close(self) -> None:
        self._board.close()
        self._upload_board()

    def _upload_board(self) -> None:
        for events in Path(self._staging.name).iterdir() if self._staging else ():
            self._run.write(f"{_TENSORBOARD}/{events.name}", events.read_bytes())


def latest_previews(run: RunFolder) -> list[str]:
    steps = run.list("previews")
    return [run.path(name) for name in run.list(steps[-1])] if steps else []
