"""Files that `predict` writes. They are signed, so that it replaces its own and never a user's."""

import hashlib
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from raytrain_jobs.errors import InputError

_SOFTWARE = "raytrain-jobs"


def signed(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    signature, content = PngImagePlugin.PngInfo(), io.BytesIO()
    signature.add_text("Software", _SOFTWARE)
    image.save(content, format, pnginfo=signature, comment=_SOFTWARE, **options)  # one is for PNG, and one for GIF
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
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == _SOFTWARE or image.info.get("comment") == _SOFTWARE.encode()
    except (OSError, Image.DecompressionBombError):
        return path.stat().st_size == 0


def refuse_to_overwrite(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() and not is_prediction(path):
            raise InputError(f"{path} exists and is not an earlier prediction; choose another --out.")
