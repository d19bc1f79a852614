"""WebDataset's tar files: a sample is the neighbouring files whose names agree up to the first dot."""

import re
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from raytrain_jobs.config.image_job import ImageDataSection
from raytrain_jobs.config.job import is_passed_over
from raytrain_jobs.data.cache import Piece
from raytrain_jobs.data.listing import IMAGE_SUFFIXES, label_files
from raytrain_jobs.data.paths import access_of, open_in_place, range_piece
from raytrain_jobs.data.shards.shard import Labels, Member, Row, Shard
from raytrain_jobs.errors import InputError

_BLOCK_BYTES, _BLOCK_ROWS = 4 * 2**20, 256
"""A block ends once it has either. The order of stored runs depends on them."""
_NUMBER_SUFFIXES = (".json", ".npy")
_Sample = dict[str, tarfile.TarInfo]
"""By extension, such as `seg.png`."""


class TarShard(Shard):
    """A block has its place in the file as a third number."""

    @classmethod
    def index(cls, path: Path, labels: Labels, columns: Sequence[str] | None) -> dict[str, Any]:
        blocks, passed_over, folders = list[list[int]](), set[str](), set[str]()
        with _explained(path), open_in_place(path, read_ahead=2 * _BLOCK_BYTES) as stream:
            for sample in _samples(stream, path, passed_over=folders):
                start, end = min(one.offset for one in sample.values()), max(map(_end, sample.values()))
                if not blocks or blocks[-1][0] == _BLOCK_ROWS or blocks[-1][1] >= _BLOCK_BYTES:
                    blocks.append([0, 0, start])
                blocks[-1][:2] = blocks[-1][0] + 1, end - blocks[-1][2]
                passed_over |= sample.keys() - {*(_chosen(sample, labels, columns) or sample)}
        extensions = sorted(f".{one}" for one in passed_over)
        return {"blocks": blocks, "columns": columns, "passed_over": extensions, "folders": sorted(folders)}

    def piece(self, block: int) -> Piece | None:
        _, size, start = self.blocks[block]
        return range_piece(self.path, start, size)

    def open_block(self, block: int) -> IO[bytes]:
        if piece := self.piece(block):
            return piece.open()
        (stream := self.path.open("rb")).seek(self.blocks[block][2])
        return stream

    def read_rows(self, block: int) -> list[Row]:
        with _explained(self.path), self.open_block(block) as stream:
            start = stream.tell()
            samples = list(_samples(stream, self.path, start + self.blocks[block][1]))
        if len(samples) != self.blocks[block][0]:
            raise InputError(f"{self.path} has changed while it was being read; run the command again.")
        return [self._row(sample, start) for sample in samples]

    def _row(self, sample: _Sample, start: int) -> Row:
        if (chosen := _chosen(sample, self.labels, self.columns)) is None:
            names = ", ".join(one.name for one in sample.values())
            fix = "pack each sample's files side by side (tar --sort=name), or name their extensions in data.columns"
            return f"{self.path} has a sample of {names}, which is not one image and its {self.labels.kind}; {fix}."
        return [Member(file.name, file.offset_data - start, file.size) for file in map(sample.__getitem__, chosen)]


def tar_files(root: Path, labels: Labels, config: ImageDataSection) -> list[Path]:
    """None unless the first begins with a sample, or the job says so. Most tar files are archives of something else."""
    files = label_files(root, config.labels, (".tar", ".tar.gz", ".tgz"))
    if config.format != "auto":  # reading a compressed one says what to do
        return files or [path for path in label_files(root, config.labels, ".gz") if path.stem.endswith(".tar")]
    if not files:
        return []
    with suppress(InputError), _explained(files[0]), open_in_place(files[0], _BLOCK_BYTES // 16) as stream:
        if any(_chosen(sample, labels, config.columns) for sample in islice(_samples(stream, files[0]), 4)):
            return files
    return []


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except (tarfile.TarError, OSError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        fix = "if it is compressed, decompress it, and else download or pack it again"
        raise InputError(f"Cannot read {path} as a plain tar file ({error}); {fix}.") from error


def _end(file: tarfile.TarInfo) -> int:
    return file.offset_data + file.size + -file.size % tarfile.BLOCKSIZE


def _files(stream: IO[bytes], path: Path, end: int | None, passed_over: set[str]) -> Iterator[tarfile.TarInfo]:
    """From where the stream is, up to `end` or the end of the archive. It notes the folders of images that it skips."""
    place, also_read = stream.tell(), access_of(path).also_read
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while (end is None or place < end) and (file := archive.next()):
            if file.size < 0 or file.issparse() or file.islnk() or file.issym():
                fix = "pack it again, with tar --dereference --hard-dereference"
                raise InputError(f"{path} holds {file.name} as a link, or in another way than as a plain file; {fix}.")
            place = _end(file) if file.isfile() else file.offset_data
            name = PurePosixPath(file.name)
            hidden = [part for part in name.parts if is_passed_over(part) and part not in also_read]
            if file.isfile() and not hidden:
                yield file
            elif name.suffix.lower() in IMAGE_SUFFIXES and name.name not in hidden:
                passed_over.update(hidden)
    # tarfile takes a damaged header, or a file that stops between two, for the end.
    stream.seek(place)
    if end is None and stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it is damaged or cut short at byte {place:,}")


def _samples(
    stream: IO[bytes], path: Path, end: int | None = None, passed_over: set[str] | None = None
) -> Iterator[_Sample]:
    def parted(file: tarfile.TarInfo) -> tuple[str, str]:
        folder, _, name = file.name.rpartition("/")
        key, _, extension = name.partition(".")
        return f"{folder}/{key}", extension.lower()

    for _, files in groupby(
        _files(stream, path, end, set() if passed_over is None else passed_over), lambda file: parted(file)[0]
    ):
        sample: _Sample = {}
        for file in files:
            if sample.setdefault(parted(file)[1], file) is not file:
                raise InputError(f"{path} holds {file.name} twice; pack it again with one.")
        yield sample


def _chosen(sample: _Sample, labels: Labels, columns: Sequence[str] | None) -> tuple[str, str] | None:
    """The extensions of the image and the label, if there is no doubt about them."""
    if columns:
        image, label = (one.lower().lstrip(".") for one in columns)
        return (image, label) if image in sample and label in sample else None
    pictures = [one for one in sample if "." + one.rpartition(".")[2] in IMAGE_SUFFIXES]
    candidates = pictures if labels.kind == "mask" else [one for one in sample if f".{one}".endswith(_NUMBER_SUFFIXES)]
    found = [one for one in candidates if set(labels.names) & {one.partition(".")[0], *re.split("[._-]", one)}]
    if not found and labels.kind != "mask":
        found = candidates
    elif not found and {*pictures} in ({"jpg", "png"}, {"jpeg", "png"}):  # a JPEG is no mask
        found = ["png"]
    images = [one for one in pictures if one not in found]
    return (images[0], found[0]) if len(images) == len(found) == 1 else None
