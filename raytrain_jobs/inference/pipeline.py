"""From input files to their outputs. The model takes batches, while threads decode ahead and write behind it."""

import mmap
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from raytrain_jobs.data.images import read_header
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.inference.outputs import OutputFolder, Predicted
from raytrain_jobs.inference.predictor import OVERLAYS, Entry, ImagePredictor, Wanted

MOST_IN_A_BATCH = 16
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}  # a CPU is slower with more than its caches hold
_THREADS = 8  # most of them wait for a disk or a bucket
_MOST_BYTES_AHEAD = 80_000_000  # two photographs of 12 megapixels


@dataclass(frozen=True)
class Pipeline:
    predictor: ImagePredictor
    source: Path
    wanted: Wanted
    out: OutputFolder | None
    """None where the outputs' bytes are to be returned."""

    def path_of(self, entry: Entry) -> Path:
        return self.source if self.source.is_file() else self.source / entry.file

    def predict_images(self, chunks: Sequence[Sequence[Entry]]) -> Iterator[Predicted]:
        """A batch lies within one chunk. Rounding depends on the batch, so that never depends on the workers."""
        with ExitStack() as stack:
            pool, writing = ThreadPoolExecutor(_THREADS), deque[Future[Predicted]]()
            stack.callback(pool.shutdown, cancel_futures=True)
            decoded = self._read_ahead(pool, [entry for chunk in chunks for entry in chunk])
            for chunk in chunks:
                for batch in self._batches(islice(decoded, len(chunk))):
                    entry, first = batch[0]
                    while len(writing) > (0 if first is None else len(batch)):
                        yield writing.popleft().result()
                    if first is None:
                        yield self._predict_alone(entry)
                        continue
                    results = self.predictor.predict_images([image for _, image in batch], self.wanted)
                    writing += (pool.submit(self._finish, *one, of) for one, of in zip(batch, results, strict=True))
            while writing:
                yield writing.popleft().result()

    def _read_ahead(self, pool: ThreadPoolExecutor, entries: list[Entry]) -> Iterator[tuple[Entry, Any]]:
        """An image of None is left to `_predict_alone`, so that a large one has the memory to itself."""
        measuring = deque(pool.submit(self._decoded_bytes, entry) for entry in entries[:MOST_IN_A_BATCH])
        reading = deque[tuple[Entry, int, Future[Tensor | None] | None]]()

        def oldest() -> tuple[Entry, Tensor | None]:
            entry, _, future = reading.popleft()
            return entry, future.result() if future else None

        for later, entry in enumerate(entries, start=MOST_IN_A_BATCH):
            measuring += (pool.submit(self._decoded_bytes, one) for one in entries[later : later + 1])
            size = measuring.popleft().result() or _MOST_BYTES_AHEAD
            while reading and (
                len(reading) > MOST_IN_A_BATCH or size + sum(one[1] for one in reading) > _MOST_BYTES_AHEAD
            ):
                yield oldest()
            reading.append((entry, size, pool.submit(self._read, entry) if 2 * size <= _MOST_BYTES_AHEAD else None))
        while reading:
            yield oldest()

    def _decoded_bytes(self, entry: Entry) -> int | None:
        """It also fetches a bucket's file into the cache."""
        with suppress(InputError):
            if self.predictor.is_thread_safe and (path := self.path_of(entry)).is_file():
                header = read_header(path)
                bands = max(3, header.bands * (header.pages if entry.page is None else 1))
                return header.height * header.width * bands * (1 if (header.dtype, bands) == ("uint8", 3) else 4)
        return None

    def _read(self, entry: Entry) -> Tensor | None:
        with suppress(InputError):  # `_predict_alone` reports it
            return self.predictor.read(self.path_of(entry), entry.page)
        return None

    def _batches(self, items: Iterable[tuple[Any, Any]]) -> Iterator[list[tuple[Any, Any]]]:
        """Of neighbours whose images have one shape."""
        most_pixels = _BATCH_PIXELS[next(self.predictor.model.parameters()).device.type]
        for shape, alike in groupby(items, lambda item: None if item[1] is None else item[1].shape[-2:]):
            size = max(1, min(MOST_IN_A_BATCH, most_pixels // shape.numel())) if shape else 1
            size = size if self.predictor.is_thread_safe else 1
            while batch := list(islice(alike, size)):
                yield batch

    def _predict_alone(self, entry: Entry) -> Predicted:
        try:
            image = self.predictor.read(self.path_of(entry), entry.page)
        except InputError as error:
            return Predicted(entry.name, entry.image, error=str(error))
        return self._finish(entry, image, *self.predictor.predict_images([image], self.wanted))

    def _finish(self, entry: Entry, image: Tensor, result: dict[str, Any]) -> Predicted:
        predicted = self.predictor.outputs(entry, self.path_of(entry), image, result, self.wanted)
        return self.out.store(predicted) if self.out else predicted

    def predict_video(self, entry: Entry, out: OutputFolder) -> Iterator[Predicted]:
        """A result for each frame, and then one for the whole."""
        from raytrain_jobs.data.video import upright_frames
        from raytrain_jobs.inference.video import Mp4Writer

        def as_image(pixels: np.ndarray) -> Tensor:
            with explained(InputError, f"The model cannot take the frames of {self.source}", "give such images"):
                return self.predictor.as_image(pixels)

        frames = ((frame, as_image(frame.pixels)) for frame in upright_frames(self.source))
        with tempfile.TemporaryFile() as file:
            with ExitStack() as stack:
                writer = None
                for batch in self._batches(frames):
                    results = self.predictor.predict_images([image for _, image in batch], self.wanted)
                    for (frame, image), result in zip(batch, results, strict=True):
                        if self.wanted.overlays and (overlay := self.predictor.draw_overlay(image, result)):
                            writer = writer or stack.enter_context(Mp4Writer(file, frame.rate))
                            writer.add(np.asarray(overlay.convert("RGB")), frame.seconds)
                        when = {"frame": frame.number, "seconds": round(frame.seconds, 3)}
                        rows = self.predictor.rows(result, image.shape[-2:], self.wanted).items()
                        timed = {table: [when | row for row in of_table] for table, of_table in rows}
                        notices = self.predictor.notices(timed)
                        yield Predicted(entry.name, entry.image, rows=timed, notices=notices, is_whole=False)
            file.flush()
            name = video_file(entry.name)
            files = {name: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)} if writer else {}
            yield out.store(Predicted(entry.name, entry.image, files, outdates=[name]))


def video_file(name: str) -> str:
    return f"{OVERLAYS}{name}.mp4"
