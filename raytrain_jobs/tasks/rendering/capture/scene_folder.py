"""The COLMAP folder that `init` keeps beside a job. It appears whole or not at all, and is made once."""

import json
import logging
import re
import subprocess
import sys
import tempfile
import zlib
from importlib.util import find_spec
from pathlib import Path

from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.listing import VIDEO_SUFFIXES, child, files_below, find_images, name_below
from raytrain_jobs.data.validation import assume
from raytrain_jobs.errors import InputError, RunError, name_some
from raytrain_jobs.tasks.rendering.capture.frames import LEAST_IMAGES, LONGEST_SIDE, copy_photographs, write_frames

log = logging.getLogger(__name__)

_RECORD = ".source.json"
_ENOUGH = 0.8
_OTHER_PICTURES = re.compile(r"(?i)(mask|depth|normal)s?(_\d+)?/")
_UNREAD_SUFFIXES = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
_ADVICE = (
    "Walk slowly around the subject instead of turning on the spot, so that neighbouring images share two thirds of "
    "their view; use good light, and keep still, textured surroundings in the picture"
)


def photographs_in(folder: Path) -> list[Path]:
    """Beside an images/ folder, other pictures are likely masks or reduced copies."""
    top = inner if (inner := child(folder, "images")) and inner.is_dir() else folder
    return [path for path in find_images(top) if not _OTHER_PICTURES.match(name_below(path, top))]


def has_photographs(folder: Path) -> bool:
    if len(photographs_in(folder)) >= LEAST_IMAGES:
        return True
    for photograph in files_below(folder, 2, _UNREAD_SUFFIXES):
        raise InputError(
            f"{folder} has photographs that cannot be read, such as {photograph.name}; export them as JPEG."
        )
    for video in files_below(folder, 1, VIDEO_SUFFIXES):
        raise InputError(f"{folder} has no poses; give one video, such as {video}, in its place.")
    return False


def make_scene(source: Path, job_file: Path, threads: int, skips_faulty: bool) -> Path:
    """`source` is a video or a folder of photographs."""
    scene = job_file.with_name(f"{job_file.stem.lstrip('.')}-scene")
    if "://" not in str(source) and scene.resolve().is_relative_to(source.resolve()):
        raise InputError(f"The poses are kept beside the job, which is inside {source}; give an --out outside that.")
    files = [source] if source.is_file() else photographs_in(source)
    checksum = zlib.crc32(repr([(path.name, _checksum(path)) for path in files]).encode())
    if scene.exists():
        record = read_json(scene / _RECORD) if (scene / _RECORD).is_file() else None
        if not isinstance(record, dict) or record.get("checksum") != checksum:
            raise InputError(f"{scene} exists, and is not made from {source}; choose another --out, or remove it.")
        for note in [*record.get("notes", []), f"The poses in {scene.name} were solved before."]:
            assume(str(note))
        return scene
    if find_spec("pycolmap") is None:
        raise InputError(
            f"{source} has no poses, and solving them needs pycolmap; install this package's [poses] extra."
        )
    scene.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".poses-", dir=scene.parent) as staging:
        (images := Path(staging, "scene", "images")).mkdir(parents=True)
        if source.is_file():
            notes, is_one_lens = write_frames(source, images), True
        else:
            lenses = copy_photographs(files, source, images, skips_faulty)
            notes, is_one_lens = _passed_over(source, [*lenses]), len({*lenses.values()}) == 1
        total = len([*images.iterdir()])
        placed, points, error = _solve(
            images.parent, [source.is_file(), is_one_lens, threads], scene.with_name(f"{scene.name}-colmap.log")
        )
        if placed < LEAST_IMAGES:
            raise InputError(f"COLMAP placed {placed} of the {total} images of {source}. {_ADVICE}.")
        found = (
            f"COLMAP placed {placed} of {total} images, with {points:,} points and a mean error of {error:.2f} pixels"
        )
        notes.append(f"{found}. They are in {scene.name}, upright and at most {LONGEST_SIDE} pixels long.")
        if placed < _ENOUGH * total:
            notes.append(f"That is few, so parts of the scene will be missing. Capture it again: {_ADVICE}.")
        (images.parent / _RECORD).write_text(json.dumps({"name": source.name, "checksum": checksum, "notes": notes}))
        images.parent.rename(scene)
    for note in notes:
        assume(note)
    return scene


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _passed_over(source: Path, photographs: list[Path]) -> list[str]:
    others = sorted(name_below(path, source) for path in set(files_below(source)).difference(photographs))
    found = f"Passed over in {source.name}, as no poses or photographs that can be read: {name_some(others)}."
    if any(name.lower().endswith(_UNREAD_SUFFIXES) for name in others):
        found += " Export HEIC and raw photographs as JPEG to have them used."
    if any(name.lower().startswith("mask") for name in others):
        found += " To use masks, copy their folder beside the scene's images/, and set data.masks."
    return [found] * bool(others)


def _solve(folder: Path, settings: list[int], crash_log: Path) -> tuple[int, int, float]:
    """The images that were placed, the points, and their mean error."""
    program = [sys.executable, "-P", "-m", f"{__package__}.colmap_process", str(folder), json.dumps(settings)]
    (scratch := folder / "scratch").mkdir()
    log_file = folder / ".colmap.log"
    with log_file.open("wb") as errors, subprocess.Popen(program, stdout=subprocess.PIPE, stderr=errors) as process:
        try:
            for line in (line for line in process.stdout or () if line.startswith(b'["')):
                doing, *progress = json.loads(line)
                log.debug("%s", doing, extra={"progress": progress})
            process.wait()
        finally:
            process.kill()
    if process.returncode:
        last_words = " ".join(log_file.read_text(errors="replace").splitlines()[-3:])
        log_file.replace(crash_log)
        raise RunError(f"COLMAP ended with the status {process.returncode}: {last_words} Its log is {crash_log}.")
    placed, points, error = read_json(scratch / "figures.json")
    scratch.rename(folder.with_name("scratch"))
    return placed, points, error
