"""Shards of images and points: Parquet files, and WebDataset's tar files."""

from collections.abc import Sequence
from pathlib import Path

from raytrain_jobs.data.listing import label_files
from raytrain_jobs.data.registry import LATER, data_format
from raytrain_jobs.data.shapes import as_points
from raytrain_jobs.data.shards.parquet import ParquetShard
from raytrain_jobs.data.shards.records import KEYS, read_shards
from raytrain_jobs.data.shards.shard import Labels, Shard
from raytrain_jobs.data.shards.webdataset import TarShard, tar_files
from raytrain_jobs.tasks.counting.config import CountDataConfig
from raytrain_jobs.tasks.counting.formats.point_files import stored_points
from raytrain_jobs.tasks.counting.points import PointLayout, PointRecord


def _labels(config: CountDataConfig) -> Labels[PointRecord]:
    def record(name: str, image: Path, file: Path, points: list[list[float]]) -> PointRecord:
        found = PointRecord(name, image, as_points(points), file=file)
        # Other data loses its repeats all at once, and is told how many there were.
        return found.without_repeats() if config.stream and config.repeated_points == "drop" else found

    return Labels("points", ("points", "heads", "dots"), record, stored_points)


@data_format("parquet", tasks=["counting"], looks_like="*.parquet of images and points", keys=KEYS, order=3 * LATER)
def read_parquet(root: Path, config: CountDataConfig) -> PointLayout | None:
    files = label_files(root, config.labels, ".parquet")
    return _layout(ParquetShard, files, root, config) if files else None


@data_format("webdataset", tasks=["counting"], looks_like="*.tar of KEY.jpg and KEY.json", keys=KEYS, order=3 * LATER)
def read_webdataset(root: Path, config: CountDataConfig) -> PointLayout | None:
    files = tar_files(root, _labels(config), config)
    return _layout(TarShard, files, root, config) if files else None


def _layout(kind: type[Shard], files: Sequence[Path], root: Path, config: CountDataConfig) -> PointLayout:
    return PointLayout(read_shards(kind, files, root, _labels(config), config), sources=files)
