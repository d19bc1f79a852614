"""Files that `predict` writes. They are signed, so that it replaces its own and never a user's."""

import csv
import hashlib
import io
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import csv_bytes, write_whole

log = logging.getLogger(__name__)

SOFTWARE = "raytrain-jobs"
POINTS_FILE = "points.csv"
_TABLE_SECONDS = 30


def signed(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    signature, content = PngImagePlugin.PngInfo(), io.BytesIO()
    signature.add_text("Software", SOFTWARE)
    image.save(content, format, pnginfo=signature, comment=SOFTWARE, **options)  # one is for PNG, and one for GIF
    return content.getvalue()


def _signatures_of(table: Path) -> Path:
    return table.with_name(f".{table.name}.predicted")


def sign_table(path: Path, content: bytes) -> None:
    """A CSV has no place for a signature, so its checksums lie beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _signatures_of(path).open("a") as file:
        print(hashlib.sha256(content).hexdigest(), file=file)


def is_prediction(path: Path) -> bool:
    if path.suffix == ".csv":
        signatures = _signatures_of(path)
        return signatures.exists() and hashlib.sha256(path.read_bytes()).hexdigest() in signatures.read_text()
    if path.suffix.lower() == ".mp4":
        import av

        with suppress(av.FFmpegError), av.open(str(path), metadata_errors="replace") as video:
            return video.metadata.get("comment") == SOFTWARE
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == SOFTWARE or image.info.get("comment") == SOFTWARE.encode()
    except (OSError, Image.DecompressionBombError):
        return path.stat().st_size == 0


def refuse_to_overwrite(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() and not is_prediction(path):
            raise InputError(f"{path} exists and is not an earlier prediction; choose another --out.")


@dataclass(frozen=True)
class Predicted:
    name: str
    image: str
    files: dict[str, bytes] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    points: list[dict[str, Any]] = field(default_factory=list)


class PointsTable:
    """A row for each point. An image that is predicted again loses its earlier rows, even if it gets no new ones."""

    def __init__(self, path: Path, columns: Sequence[str], is_wanted: bool) -> None:
        is_ours = path.exists() and is_prediction(path)
        earlier = csv.DictReader(io.StringIO(read_text(path) if is_ours else "", newline=""))
        self.path, self.is_wanted, self._has_changed = path, is_wanted, False
        self._columns = ["image", *columns] if is_wanted else earlier.fieldnames or []
        # As text, since a folder of crowds has millions of points.
        self._lines = {image: _as_lines(rows, self._columns) for image, rows in groupby(earlier, itemgetter("image"))}

    def add(self, result: Predicted) -> None:
        named, *rows = _as_stored([{"image": result.image, **row} for row in ({}, *result.points)])
        if self.is_wanted:
            self._lines[named["image"]], self._has_changed = _as_lines(rows, self._columns), True
        elif self._lines.pop(named["image"], None):
            if not self._has_changed:
                log.warning("These images lose their earlier rows in %s; --points writes new ones.", self.path)
            self._has_changed = True

    def write(self) -> None:
        if self._has_changed:
            _write_signed(self.path, self._columns, "".join(self._lines[image] for image in sorted(self._lines)))


def remove_probabilities(out: Path, new: Predicted) -> None:
    """Those of an earlier prediction, which would pass for the new mask's."""
    mask, name = f"{new.name}.png", f"probabilities/{new.name}.npy"
    if mask not in new.files or not (out / name).exists():
        return
    is_ours = False
    with suppress(OSError, ValueError, EOFError), Image.open(out / mask) as earlier:
        stored = np.load(out / name, mmap_mode="r")
        is_ours = stored.dtype == np.float16 and stored.shape[1:] == earlier.size[::-1]
    if is_ours:
        (out / name).unlink()
    if name not in new.files:
        what = "are removed with the masks that they belong to" if is_ours else "are not of these masks, and stay"
        log.warning("Earlier files in %s %s; --probabilities writes new ones.", out / "probabilities", what)


def write_predictions(
    results: Iterable[Predicted], out: Path, table_file: str, points: PointsTable | None = None
) -> tuple[list[Path], list[str]]:
    """Returns the predictions' files, and the images that could not be read."""
    files, errors, tabled_at = [], {}, time.monotonic()
    rows: list[dict[str, Any]] = []

    def write_tables() -> None:
        _write_table(out / table_file, rows)
        if points:
            points.write()

    try:
        for result in results:
            if result.error:
                log.warning("%s", result.error)
                errors[result.image] = result.error
                continue
            rows += [{"image": result.image, **result.row}] if result.row else []
            if points:
                points.add(result)
            remove_probabilities(out, result)
            for name, content in result.files.items():
                write_whole(out / name, content)
            if rows and time.monotonic() - tabled_at > _TABLE_SECONDS:  # even SIGKILL leaves most of them
                write_tables()
                tabled_at = time.monotonic()
            files += [] if result.row else [out / name for name in result.files][:1]
    finally:  # an interruption does not lose the rows before it
        if rows:
            write_tables()
            files += [out / table_file, *([points.path] if points and points.is_wanted else [])]
    if not files:
        raise InputError(f"No image could be read. {next(iter(errors.values()), '')}")
    return sorted(files), sorted(errors)


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    """The rows of earlier predictions into this folder stay, as their pictures do."""
    new, earlier = _as_stored(rows), csv.DictReader(io.StringIO(read_text(path) if path.exists() else "", newline=""))
    by_image, columns = {row["image"]: row for row in [*earlier, *new]}, list(new[0])
    _write_signed(path, columns, _as_lines((by_image[image] for image in sorted(by_image)), columns))


def _as_stored(rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    """As they would be read back, with their text made safe for a spreadsheet."""
    return list(csv.DictReader(io.StringIO(csv_bytes(rows).decode(), newline="")))


def _as_lines(rows: Iterable[dict[str, str]], columns: Sequence[str]) -> str:
    csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore").writerows(rows)
    return text.getvalue()


def _write_signed(path: Path, columns: Sequence[str], lines: str) -> None:
    content = (_as_lines([{column: column for column in columns}], columns) + lines).encode()
    sign_table(path, content)
    write_whole(path, content)
