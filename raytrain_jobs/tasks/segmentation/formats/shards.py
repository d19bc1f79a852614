"""Shards of images and masks: Parquet files as Hugging Face stores data sets, and WebDataset's tar files."""

from collections.abc import Sequence
from pathlib import Path

from raytrain_jobs.data.listing import label_files
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.shards.parquet import ParquetShard
from raytrain_jobs.data.shards.records import KEYS, read_shards
from raytrain_jobs.data.shards.shard import Labels, Shard
from raytrain_jobs.data.shards.webdataset import TarShard, tar_files
from raytrain_jobs.tasks.segmentation.class_tables import with_table
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.masks import MaskLayout, MaskRecord

_COLUMNS = ("mask", "label", "labels", "annotation", "segmentation", "segmentation_mask", "semantic_segmentation")


def _record(name: str, image: Path, mask: Path, content: None) -> MaskRecord:
    return MaskRecord(name, image, mask)


@data_format("parquet", tasks=["segmentation"], looks_like="*.parquet of images and masks", keys=KEYS, order=60)
def read_parquet(root: Path, config: SegDataConfig) -> MaskLayout | None:
    files = label_files(root, config.labels, ".parquet")
    return _layout(ParquetShard, files, root, Labels("mask", _COLUMNS, _record), config)


@data_format(
    "webdataset", tasks=["segmentation"], looks_like="*.tar of KEY.jpg and KEY.mask.png", keys=KEYS, order=3 * LATER
)
def read_webdataset(root: Path, config: SegDataConfig) -> MaskLayout | None:
    labels = Labels("mask", (*_COLUMNS, "seg", "gt", "target"), _record)
    return _layout(TarShard, tar_files(root, labels, config), root, labels, config)


def _layout(
    kind: type[Shard], files: Sequence[Path], root: Path, labels: Labels, config: SegDataConfig
) -> MaskLayout | None:
    if not files:
        return None
    return with_table(MaskLayout(read_shards(kind, files, root, labels, config), sources=files), root, config)
