"""Files that `predict` writes. They are signed, so that it replaces its own and never a user's."""

import hashlib
import io
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from raytrain_jobs.data.paths import data_path
from raytrain_jobs.data.tiff import is_tiff, read_page, tiff_info
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import RunFolder, write_whole

SOFTWARE = "raytrain-jobs"
_FEATURES = b'"features": '
_RETRY_SECONDS = 60.0
Rows = dict[str, list[dict[str, Any]]]
"""By the name of their table."""


def signed(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    text, content = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text("Software", SOFTWARE)
    image.save(content, format, pnginfo=text, comment=SOFTWARE, **options)  # one is for PNG, and one for GIF
    return content.getvalue()


def signature(content: bytes | np.ndarray) -> str:
    """With a checksum, for the formats in which a GIS keeps it through a user's corrections."""
    return f"{SOFTWARE} {zlib.crc32(content if isinstance(content, bytes) else np.ascontiguousarray(content).data):08x}"


def signed_geojson(features: bytes) -> bytes:
    return b'{"type": "FeatureCollection", "generator": "%s", %s%s}' % (
        signature(features).encode(),
        _FEATURES,
        features,
    )


def signatures_of(table: Path) -> Path:
    """A table has no place for a signature, so its checksums lie beside it."""
    return table.with_name(f".{table.name}.predicted")


def is_prediction(path: Path) -> bool:
    if path.suffix in (".csv", ".json"):
        signatures = signatures_of(path)
        return signatures.exists() and hashlib.sha256(path.read_bytes()).hexdigest() in signatures.read_text()
    if path.suffix == ".geojson":
        return (content := path.read_bytes()) == signed_geojson(content.partition(_FEATURES)[2][:-1])
    if is_tiff(path):
        with suppress(InputError):
            software = tiff_info(path).software
            return software.startswith(SOFTWARE) and software == signature(read_page(path, 0))
        return False
    if path.suffix.lower() == ".mp4":
        import av

        with suppress(av.FFmpegError), av.open(os.fspath(path), metadata_errors="replace") as video:
            return video.metadata.get("comment") == SOFTWARE
    try:
        with path.open("rb") as file, Image.open(file) as image:
            return image.info.get("Software") == SOFTWARE or image.info.get("comment") == SOFTWARE.encode()
    except (OSError, Image.DecompressionBombError):
        return path.stat().st_size == 0


def refuse_to_overwrite(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() and not is_prediction(path):
            raise InputError(f"{path} exists and is not an earlier prediction; choose another --out.")


@dataclass(frozen=True)
class Predicted:
    """Of one image, or of one frame of a video."""

    name: str
    image: str
    files: dict[str, Any] = field(default_factory=dict)
    """The bytes that are still to be written, by their path below the output folder."""
    rows: Rows = field(default_factory=dict)
    outdates: Sequence[str] = ()
    """Files that an earlier prediction with other options may have left, which would pass for this one's."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files, once they are written."""
    notices: Sequence[str] = ()
    error: str | None = None
    is_whole: bool = True
    """False for a frame."""


class OutputFolder:
    """On a disk, or in a bucket. `path` is for reading; of a bucket, it shows what was there at first."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.path = data_path(location)
        self.bucket = RunFolder.at(location).with_retries(_RETRY_SECONDS) if "://" in str(location) else None

    def location(self, name: str = "") -> Path | str:
        return self.bucket.child(name).location if self.bucket else self.path / name

    def write(self, name: str, content: bytes) -> None:
        if self.bucket:
            self.bucket.write(name, content)
        else:
            write_whole(self.path / name, content)

    def delete(self, name: str) -> None:
        if self.bucket:
            self.bucket.delete(name)
        else:
            (self.path / name).unlink()

    def store(self, result: Predicted) -> Predicted:
        notices = [*result.notices, *self._remove_probabilities(result)]
        for name in result.outdates:
            if name not in result.files and (self.path / name).is_file() and is_prediction(self.path / name):
                self.delete(name)
                notices.append(
                    "Earlier overlays, polygons or GeoTIFFs of these images no longer hold, and are removed."
                )
        for name, content in result.files.items():
            self.write(name, content)
        sizes = {name: len(content) for name, content in result.files.items()}
        return replace(result, files={}, outdates=(), sizes=sizes, notices=notices)

    def _remove_probabilities(self, new: Predicted) -> list[str]:
        """They have no signature, and are known by the shape of their mask. Returns what to tell the user."""
        out, mask, name = self.path, f"{new.name}.png", f"probabilities/{new.name}.npy"
        if mask not in new.files or not (out / name).exists():
            return []
        is_ours = False
        with suppress(OSError, ValueError, EOFError), (out / mask).open("rb") as file, Image.open(file) as earlier:
            stored = np.load(os.fspath(out / name), mmap_mode="r")
            is_ours = stored.dtype == np.float16 and stored.shape[1:] == earlier.size[::-1]
        if is_ours:
            self.delete(name)
        what = "are removed with the masks that they belong to" if is_ours else "are not of these masks, and stay"
        notice = f"Earlier files in {out / 'probabilities'} {what}; --probabilities writes new ones."
        return [] if name in new.files else [notice]
