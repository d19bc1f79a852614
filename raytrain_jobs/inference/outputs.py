"""Files that `predict` writes. They are signed, so that it replaces its own and never a user's."""

import csv
import hashlib
import io
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import csv_bytes, write_whole

log = logging.getLogger(__name__)

SOFTWARE = "raytrain-jobs"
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


def write_predictions(results: Iterable[Predicted], out: Path, table_file: str) -> tuple[list[Path], list[str]]:
    """Returns the predictions' files, and the images that could not be read."""
    files, rows, errors, tabled_at = [], [], {}, time.monotonic()
    try:
        for result in results:
            if result.error:
                log.warning("%s", result.error)
                errors[result.image] = result.error
                continue
            rows += [{"image": result.image, **result.row}] if result.row else []
            remove_probabilities(out, result)
            for name, content in result.files.items():
                write_whole(out / name, content)
            if rows and time.monotonic() - tabled_at > _TABLE_SECONDS:  # even SIGKILL leaves most of them
                _write_table(out / table_file, rows)
                tabled_at = time.monotonic()
            files += [] if result.row else [out / name for name in result.files][:1]
    finally:  # an interruption does not lose the rows before it
        if rows:
            _write_table(out / table_file, rows)
            files.append(out / table_file)
    if not files:
        raise InputError(f"No image could be read. {next(iter(errors.values()), '')}")
    return sorted(files), sorted(errors)


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    """The rows of earlier predictions into this folder stay, as their pictures do."""
    texts = (csv_bytes(rows).decode(), read_text(path) if path.exists() else "")
    new, earlier = (list(csv.DictReader(io.StringIO(text, newline=""))) for text in texts)
    by_image = {row["image"]: row for row in [*earlier, *new]}
    content = io.StringIO()
    writer = csv.DictWriter(content, list(new[0]), extrasaction="ignore")
    writer.writeheader()
    writer.writerows(by_image[image] for image in sorted(by_image))
    sign_table(path, content.getvalue().encode())
    write_whole(path, content.getvalue().encode())
