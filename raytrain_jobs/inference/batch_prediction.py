"""`predict` for images and videos: what there is to do, what may be written, and the record of what is done."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, cast

from raytrain_jobs.data.listing import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_below, stem_below
from raytrain_jobs.errors import InputError, name_some
from raytrain_jobs.inference.georeference import side_files
from raytrain_jobs.inference.outputs import OutputFolder, Predicted, is_prediction, refuse_to_overwrite
from raytrain_jobs.inference.pipeline import MOST_IN_A_BATCH, Pipeline, video_file
from raytrain_jobs.inference.predictor import Entry, ImagePredictor, Wanted
from raytrain_jobs.inference.progress_file import ProgressFile

log = logging.getLogger(__name__)

_LEAST_CHUNKS = 32  # so that a few images still spread over the workers
_LEAST_SECONDS, _MOST_SHARE = 2.0, 0.05  # between two writes of the tables, and of the time that those take
OnWorkers = Callable[[list[list[Entry]]], Iterator[Predicted]]


def is_video(source: Path) -> bool:
    return source.suffix.lower() in VIDEO_SUFFIXES and source.is_file()


class BatchPrediction:
    def __init__(self, predictor: ImagePredictor, source: Path, out: OutputFolder, wanted: Wanted, model: str) -> None:
        """`model` changes with the weights, the settings and the code."""
        self._pipeline, self._out, self._is_video = Pipeline(predictor, source, wanted, out), out, is_video(source)
        self._tables = predictor.tables(wanted, self._is_video)
        for table in self._tables:
            table.open(out)
        self._progress = ProgressFile(out, self._tables)
        self._entries = [self._video(source)] if self._is_video else _images(predictor, source, out.path)
        recipe = hashlib.sha256(repr((model, wanted)).encode(errors="backslashreplace")).hexdigest()
        self._fingerprints = {entry.name: self._fingerprint(recipe, entry) for entry in self._entries}

    def _video(self, source: Path) -> Entry:
        """It keeps its extension where another input has its stem."""
        other = self._progress.done.get(source.stem)
        return Entry(source.name if other and other.image != source.name else source.stem, source.name)

    def _fingerprint(self, recipe: str, entry: Entry) -> str:
        path, versions = self._pipeline.path_of(entry), None
        with suppress(OSError):  # reading it says what is wrong
            versions = [(one.st_size, one.st_mtime_ns) for one in (file.stat() for file in (path, *side_files(path)))]
        return hashlib.sha256(ascii((recipe, str(path), entry, versions)).encode()).hexdigest()[:24]

    def run(
        self, fresh: bool, on_workers: OnWorkers | None, with_progress: Callable[..., Iterable[Any]]
    ) -> tuple[list[Any], list[str]]:
        """Returns the predictions' files, and the images that could not be read."""
        left = [e for e in self._entries if fresh or not self._progress.is_done(e.name, self._fingerprints[e.name])]
        self._refuse_other_files(left)
        if done := len(self._entries) - len(left):
            log.warning(
                "%d of %d are already predicted with these weights; --fresh repeats them.", done, done + len(left)
            )
        self._progress.forget({entry.name: entry.image for entry in left})
        errors = {}
        if left:
            with closing(cast(Generator[Predicted], self._predict(left, on_workers))) as results:
                errors = self._record(with_progress(results, "Predicting", total=None if self._is_video else len(left)))
        if not (files := self._files()):
            raise InputError(f"No image could be read. {next(iter(errors.values()), '')}")
        return [self._out.location(name) for name in sorted(files, key=Path)], sorted(errors)

    def _predict(self, entries: list[Entry], on_workers: OnWorkers | None) -> Iterator[Predicted]:
        if self._is_video:
            return self._pipeline.predict_video(entries[0], self._out)
        entries = [_with_geotiff(entry, self._out.path) for entry in entries]
        size = max(1, min(MOST_IN_A_BATCH, len(entries) // _LEAST_CHUNKS))
        chunks = [entries[first : first + size] for first in range(0, len(entries), size)]
        return (on_workers or self._pipeline.predict_images)(chunks)

    def _record(self, results: Iterable[Predicted]) -> dict[str, str]:
        """Returns the errors, by image."""
        errors, said, due = {}, set[str](), time.monotonic() + _LEAST_SECONDS
        try:
            for result in results:
                if result.error:
                    log.warning("%s", result.error)
                    errors[result.image] = result.error
                    continue
                result = self._out.store(result) if result.files else result
                for table in self._tables:
                    table.add(result)
                if result.is_whole:
                    self._progress.add(result, self._fingerprints[result.name])
                for notice in sorted(set(result.notices) - said):
                    log.warning("%s", notice)
                said.update(result.notices)
                if (started := time.monotonic()) > due:  # even SIGKILL loses little
                    self._write_records()
                    due = started + max(_LEAST_SECONDS, (time.monotonic() - started) / _MOST_SHARE)
        finally:
            self._write_records()
        return errors

    def _write_records(self) -> None:
        for table in self._tables:
            table.write()
        self._progress.write()

    def _files(self) -> list[str]:
        """The tables, and the first file of each image that has no row in the task's own."""
        done = [self._progress.done[entry.name] for entry in self._entries if entry.name in self._progress.done]
        without_row = (one for one in done if self._is_video or self._pipeline.predictor.table_file not in one.tables)
        tables = [table.name for table in self._tables if table.is_wanted and table.exists and done]
        return [name for one in without_row for name in list(one.sizes)[:1]] + tables

    def _refuse_other_files(self, left: Sequence[Entry]) -> None:
        out, predictor, wanted = self._out.path, self._pipeline.predictor, self._pipeline.wanted

        def names(entry: Entry) -> list[str]:
            if self._is_video:
                return [video_file(entry.name)] * wanted.overlays
            return predictor.file_names(entry.name, wanted)

        for name, count in Counter(name for entry in self._entries for name in names(entry)).items():
            if count > 1:
                raise InputError(f"Two predictions would both be {name}; rename the input's folder of that name.")
        tables = [table.name for table in self._tables if table.is_wanted]
        refuse_to_overwrite(out / name for name in (*(name for entry in left for name in names(entry)), *tables))
        for name, *_ in left if wanted.probabilities else ():
            if (path := out / f"probabilities/{name}.npy").exists() and not (out / f"{name}.png").exists():
                raise InputError(f"{path} exists and is not an earlier prediction; choose another --out.")


def _images(predictor: ImagePredictor, source: Path, out: Path) -> list[Entry]:
    entries = []
    for stem, file in _files_to_predict(source, out).items():
        for page in predictor.slices(source if source.is_file() else source / file):
            name = stem if page is None else f"{stem}/{page:04d}"
            entries.append(Entry(name, file, page))
    return entries


def _with_geotiff(entry: Entry, out: Path) -> Entry:
    """In the input's own folder, the first name is the input."""
    choices = (f"{entry.name}.tif", f"{entry.name}.mask.tif") if entry.file.lower().endswith((".tif", ".tiff")) else ()
    return entry._replace(
        geotiff=next((one for one in choices if not (out / one).exists() or is_prediction(out / one)), None)
    )


def _files_to_predict(source: Path, out: Path) -> dict[str, str]:
    """Paths below `source`, by the name of their output. Sub-folders stay apart, and earlier output is left out."""
    if source.is_file():
        return {source.stem: source.name}
    out = out.resolve()
    found = files_below(source, suffixes={*IMAGE_SUFFIXES, *VIDEO_SUFFIXES})
    inputs = [path for path in found if not (path.resolve().is_relative_to(out) and is_prediction(path))]
    if videos := [path.relative_to(source).as_posix() for path in inputs if path.suffix.lower() in VIDEO_SUFFIXES]:
        log.warning("Videos inside a folder are left out: %s. Give each as the input.", name_some(videos))
    paths = [path for path in inputs if path.suffix.lower() not in VIDEO_SUFFIXES]
    if not paths:
        raise InputError(f"{source} holds no images; give an image, one video, or a folder of PNG or JPEG files.")
    uses = Counter(stem_below(path, source).casefold() for path in paths)
    below = {path.relative_to(source).as_posix(): stem_below(path, source) for path in paths}
    outputs = dict[str, str]()
    for name, stem in below.items():
        if (other := outputs.setdefault(name if uses[stem.casefold()] > 1 else stem, name)) != name:
            raise InputError(f"{other} and {name} in {source} would have the same output file; rename one.")
    return outputs
