"""What segmentation's and counting's data share: a list of labelled images."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import torch
from torch import Tensor

from raytrain_jobs.config.image_job import ImageJob
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.data.bands import read_input, resolve_bands
from raytrain_jobs.data.images import Header
from raytrain_jobs.data.inventory import NamesItsFiles
from raytrain_jobs.data.listing import label_files, name_below
from raytrain_jobs.data.parts import whole_of
from raytrain_jobs.data.paths import Access, access_for
from raytrain_jobs.data.sample_cache import SampleCache
from raytrain_jobs.data.scan import check_pixels, image_headers, image_sizes, sample_key, warn_of_shared_files
from raytrain_jobs.data.shards.records import ShardNames, ShardRecords, block_sizes, listed, sample_evenly
from raytrain_jobs.data.skipping import faulty_samples, sparing_samples
from raytrain_jobs.data.splits import Layout, NamedImage, page_of, pick_split, settle_splits
from raytrain_jobs.data.stored_scans import StoredScans
from raytrain_jobs.data.validation import assume, checking, collecting, warn
from raytrain_jobs.engine.evaluation import checksum
from raytrain_jobs.engine.prefetch import SHARE_OF_CACHE
from raytrain_jobs.engine.task import (
    Batch,
    Samples,
    Streams,
    Suggestions,
    TaskData,
)
from raytrain_jobs.errors import InputError

ImageJobT = TypeVar("ImageJobT", bound=ImageJob)
RecordT = TypeVar("RecordT", bound=NamedImage)
_STARTER_STEPS = 2000
_SIZES_LOOKED_AT = 50
_SAMPLED = 128
_SAMPLES_A_PART = 1000
_MANY_SAMPLES = 20_000


class LabelledImageData(TaskData[ImageJobT], NamesItsFiles, Streams, Generic[ImageJobT, RecordT]):
    """Its records, of the type RecordT, have a `name` and an `image`."""

    choosing_keys = "data.format, data.images and data.labels"
    settled_keys: ClassVar[tuple[str, ...]] = ("data.channels", "data.scaling", "data.pages", "data.keep_together")
    _reads_all = False

    @abstractmethod
    def read_layout(self) -> Layout[RecordT]:
        """The data as its format gives it."""

    @abstractmethod
    def load_record(self, record: RecordT) -> Batch:
        """The whole image, from `read_pixels`, under `image`, and its labels."""

    @abstractmethod
    def checksums_of(self, split: str) -> list[int]:
        """Of the labels of each record of train or val, unless those are in streamed shards."""

    @abstractmethod
    def scan_labels(self, records: list[RecordT]) -> None:
        """The scans that resolving and `check` make of each record, beyond its pixels."""

    @abstractmethod
    def augment(self, sample: Batch) -> Batch:
        """Leaves `sample` as it is."""

    @abstractmethod
    def training_classes(self) -> list[list[Any]] | None:
        """Those that each checked training record has, where the labels have classes."""

    @cached_property
    def _access(self) -> Access:
        config, scans = self.job.data, StoredScans(self.job.run.storage) if self.job.data.stream else None
        return replace(access_for(self.job), scans=scans, in_windows=bool(config.tile))

    @property
    def stored_scans(self) -> StoredScans | None:
        return self._access.scans

    @property
    def is_sampled(self) -> bool:
        return self.job.data.stream and not self._reads_all

    def in_full(self, changes: Mapping[str, Any] | None = None) -> Self:
        data = type(self)(self.job.with_values(changes or {}))
        data._reads_all, data._access, data.root = True, self._access, self.root
        return data

    def scan_parts(self) -> list[Any]:
        """A shard needs no index to be a part, and making that index is half of the work."""
        config = self.job.data
        may_be_shards = config.format in ("auto", "parquet", "webdataset") and not config.factory
        if may_be_shards and (shards := label_files(self.root, config.labels, (".parquet", ".tar"))):
            return [name_below(path, self.root) for path in shards]
        with collecting():
            count = sum(map(len, self.layout.splits.values()))
        return [slice(start, start + _SAMPLES_A_PART) for start in range(0, count, _SAMPLES_A_PART)]

    def scan_part(self, part: str | slice) -> None:
        data = self.in_full({"data.labels": [part]}) if isinstance(part, str) else self
        with collecting(), checking(self.root):
            records = data._every_record if isinstance(part, str) else data._every_record[part]
            data.scan_labels(records)
            check_pixels(self.job.data.root, {"all": [record.image for record in records]})

    @cached_property
    def _every_record(self) -> list[RecordT]:
        return [record for records in self.layout.splits.values() for record in listed(records, self.job.data)]

    @cached_property
    def layout(self) -> Layout[RecordT]:
        with sparing_samples(self.job.data.skip_faulty is not False):
            return self.read_layout()

    @cached_property
    def _skipped(self) -> list[str]:
        if (given := self.job.data.skip_faulty) is not True:
            return given or []
        return faulty_samples(self.root, self.in_full({"data.skip_faulty": False})._examine)

    def _examine(self) -> dict[str, list[object]]:
        records = self._every_record
        with checking(self.root):
            self.job = self.resolved_job()
        self.check()
        rows = (name for of in self.layout.splits.values() if isinstance(of, ShardRecords) for name in ShardNames(of))
        files = {self._skip_name(one): [sample_key(one.image, page_of(one)), *self.files_of(one)] for one in records}
        return {name: [] for name in rows} | files

    def _skip_name(self, record: RecordT) -> str:
        """Unlike a file's record's name, this differs between splits."""
        in_shard = getattr(record.image, "sample", None)
        return in_shard or sample_key(record.image, page_of(record)).removeprefix(f"{self.root}/")

    def files_of(self, record: RecordT) -> list[Path]:
        return [record.image]

    @cached_property
    def _settled(self) -> tuple[dict[str, Sequence[RecordT]], list[str]]:
        layout, skipped = self.layout, set(self._skipped)
        # Releases before 0.6 unpacked Parquet files into the cache, and stored those paths.
        unpacked = {Path(name).parts[-2:] for name in skipped if Path(name).match("*.parquet/row-*-image")}

        def kept(records: Sequence[RecordT]) -> Sequence[RecordT]:
            if isinstance(records, ShardRecords):
                return records.without(skipped)
            return [r for r in records if self._skip_name(r) not in skipped and r.image.parts[-2:] not in unpacked]

        if skipped:
            layout = replace(layout, splits={split: kept(records) for split, records in layout.splits.items()})
        return settle_splits(layout, self.job.data)

    @property
    def splits(self) -> dict[str, Sequence[RecordT]]:
        return self._settled[0]

    def records(self, split: str) -> Sequence[RecordT]:
        return pick_split(self.splits, split, self.job.data)

    @cached_property
    def _checked(self) -> dict[str, list[RecordT]]:
        return {}

    def checked(self, *splits: str) -> list[RecordT]:
        """The records whose files are read before training: all, or of streamed data a sample."""
        for split in (split for split in splits if split not in self._checked):
            records = self.records(split)
            self._checked[split] = (
                sample_evenly(records, _SAMPLED) if self.is_sampled else listed(records, self.job.data)
            )
        return [record for split in splits for record in self._checked[split]]

    @cached_property
    def headers(self) -> list[Header | None]:
        """Of the checked images of train, and then of val."""
        return image_headers(self.job.data.root, [record.image for record in self.checked("train", "val")])

    def read_pixels(self, record: RecordT) -> Tensor:
        return read_input(record.image, page_of(record), self.job.data)

    def resolved_job(self) -> ImageJobT:
        """Returns a copy, for a subclass to fill in."""
        for key, name in references(self.job.model_dump()).items():
            import_own(key, name, self.job.run.code)
        job, train, val = self.job.model_copy(deep=True), self.checked("train"), self.checked("val")
        self._say_how_it_is_read()
        warn_of_shared_files(*([r.image for r in records if page_of(r) in (None, 0)] for records in (train, val)))
        resolve_bands(job.data, [(r.image, page_of(r)) for r in train + val], self.headers, len(train))
        if job.data.skip_faulty is True:
            job.data.skip_faulty = self._skipped
        if job.data.keep_together == "auto" and job.data.reading > 1:
            job.data.keep_together = cast(Any, self._settled[1])
        return job

    def _say_how_it_is_read(self) -> None:
        train, job = self.records("train"), self.job
        count = len(train) + len(self.records("val"))
        if self.is_sampled:
            seen = f"{len(self.checked('train', 'val')):,} of the {count:,} samples"
            assume(f"The data is streamed, so only {seen} are checked now (data.stream); `check` reads them all.")
        elif not job.data.stream and count >= _MANY_SAMPLES and self._is_fetched(train):
            assume(f"All {count:,} samples are read before the first step; with data.stream=true only a few are.")
        if not isinstance(train, ShardRecords) or not (piece := getattr(train.block_file(0), "piece", None)):
            return
        if not job.train.shuffle_blocks and not self._reads_all and len(train.block_sizes) * piece.size > piece.room:
            warn("Larger than the disk cache, so that each sample costs a block; set train.shuffle_blocks", [self.root])
        in_use = min(len(train.block_sizes), (job.train.shuffle_blocks or 0) * job.micro_batches) * piece.size
        if in_use > SHARE_OF_CACHE * piece.room:
            fix = "on one node, raise run.disk_cache_mb or lower train.shuffle_blocks"
            warn(f"The blocks in use take {in_use / 2**20:,.0f} MiB, too much to fetch ahead ({fix})", [self.root])

    def _is_fetched(self, records: Sequence[RecordT]) -> bool:
        if isinstance(records, ShardRecords):
            return records.runs[0].shard.piece(0) is not None
        return any(getattr(record.image, "piece", None) for record in records)

    def files_used(self) -> dict[str, Iterable[Path]]:
        splits = {split: listed(records, self.job.data) for split, records in self.layout.splits.items()}
        images = {f"{split} images": {whole_of(record.image) for record in of} for split, of in splits.items()}
        labels = {file for of in splits.values() for record in of for file in self.files_of(record)[1:]}
        return {**images, "labels": [*map(whole_of, labels), *map(whole_of, self.layout.sources)]}

    def _samples(self, split: str) -> Samples:
        """Whole images."""
        records = self.records(split)
        if isinstance(records, ShardRecords):
            names, files = cast(Sequence[str], ShardNames(records)), lambda index: [records.block_file(index)]
        else:
            names, files = [record.name for record in records], lambda index: self.files_of(records[index])
        fetched = files if self._is_fetched(records) else None
        return Samples(names, lambda index: self.load_record(records[index]), files=fetched)

    def training_samples(self) -> Samples:
        whole, augment = self._samples("train"), cast(Callable[[Batch], Batch], self.augment)
        load = SampleCache(whole.load, self.job.run.cache_mb)
        if self.job.data.augment.factory:  # type: ignore[attr-defined]
            augment = _on_a_copy(self.job.call_factory("data.augment.factory"))
        blocks = block_sizes(self.records("train")) if self.job.train.shuffle_blocks else None
        return replace(whole, load=lambda index: augment(load(index)), cache=load, classes=self._classes, blocks=blocks)

    def _classes(self) -> list[list[Any]] | None:
        return (self.in_full() if self.is_sampled else self).training_classes()

    def scoring_samples(self, split: str) -> Samples:
        return self._samples(split)

    def label_checksums(self) -> dict[str, dict[str, int]]:
        def of(split: str) -> dict[str, int]:
            if isinstance(records := self.records(split), ShardRecords):
                return {shard.name: listing_checksum([shard.path]) for shard, _ in records.runs}
            return dict(zip((record.name for record in records), self.checksums_of(split), strict=True))

        return {"train": of("train"), "val": of("val")}

    def check(self) -> None:
        images = {split: [r.image for r in self.checked(split) if page_of(r) in (None, 0)] for split in self.splits}
        check_pixels(self.job.data.root, images, is_scaled=self.job.data.scaling not in (None, "auto"))

    def suggest(self) -> Suggestions:
        splits = {split: records for split, records in self.layout.splits.items() if records}
        if not splits:
            raise InputError(f"{self.job.data.root} has no labelled image that can be used.")
        trained = "train" if "train" in splits else next(iter(splits))
        records = splits[trained]
        is_lazy = isinstance(records, ShardRecords)
        some = (
            sample_evenly(records, _SIZES_LOOKED_AT)
            if is_lazy
            else records[:: max(1, len(records) // _SIZES_LOOKED_AT)]
        )
        sides = sorted(min(size) for size in image_sizes(self.job.data.root, [r.image for r in some]) if size)
        has_gpu, is_weighted = torch.cuda.is_available(), bool(self.job.train.sample_weights)
        crop = max(32, min(sides[len(sides) // 2] if sides else 0, 448 if has_gpu else 256) // 32 * 32)
        steps = max(_STARTER_STEPS, 10 * len(records) // 8)
        return {
            "data.format": (self.layout.format, ""),
            **({} if trained == "train" else {"data.train_on": (trained, "the data has no training split")}),
            "data.augment.crop": (crop, "side of the training crops"),
            "model.backbone": ("resnet18", "any timm model; its ImageNet weights are downloaded once"),
            "optimizer.name": ("adamw", ""),
            "optimizer.lr": (0.001, ""),
            "train.steps": (steps, ""),
            "train.batch_size": (8, "over all workers; each needs a micro-batch of 4"),
            "train.validate_every": (steps // 10, ""),
            **({"train.shuffle_blocks": (16, "keeps reads local")} if is_lazy and not is_weighted else {}),
        }


def listing_checksum(files: Iterable[Path]) -> int:
    """From the sizes and times of files that are not read."""
    return checksum([(status.st_size, status.st_mtime_ns) for status in (file.stat() for file in files)])


def _on_a_copy(augment: Callable[[Batch], Batch]) -> Callable[[Batch], Batch]:
    return lambda sample: augment({name: value.clone() for name, value in sample.items()})
