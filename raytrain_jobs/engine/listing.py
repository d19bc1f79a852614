"""Lists a data folder, in an order that is the same on any system, and says which folders it passes over."""

from collections.abc import Iterator
from pathlib import Path

from raytrain_jobs.config.job import is_passed_over
from raytrain_jobs.engine.findings import assume

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"}
_OF_SYSTEMS = ("__macosx", "@eadir")


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files and thumbnail folders."""
    listed = []
    for path in sorted(folder.iterdir(), key=str) if folder.is_dir() else ():
        if not is_passed_over(path.name) or path.name in getattr(folder, "also_read", ()):
            listed.append(path)
        elif _may_hold_data(path):
            assume(f"Folders named {path.name} are passed over; to read them, set data.also_read=[{path.name!r}].")
    return listed


def _may_hold_data(path: Path) -> bool:
    """Tools keep many hidden folders beside the data, so those count only if they have an image at the top."""
    if path.name.lower() in _OF_SYSTEMS:
        return False
    try:
        return path.is_dir() and any(
            not path.name.startswith(".") or inner.suffix.lower() in IMAGE_SUFFIXES for inner in path.iterdir()
        )
    except PermissionError:
        return False


def files_below(folder: Path, depth: int = 30) -> Iterator[Path]:
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif depth and not folder.resolve().is_relative_to(path.resolve()):  # a link may lead back up
            yield from files_below(path, depth - 1)
