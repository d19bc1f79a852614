"""Parquet files with an image and a mask column, as Hugging Face stores data sets."""

from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain_jobs.data.cache import cache_entry, fill_once, has_room
from raytrain_jobs.data.listing import label_files, split_in_path
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.validation import checking
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.segmentation.class_tables import with_table
from raytrain_jobs.tasks.segmentation.config import SegDataConfig
from raytrain_jobs.tasks.segmentation.masks import MaskLayout, MaskRecord

_IMAGE_COLUMNS = ("image", "pixel_values", "img")
_MASK_COLUMNS = ("mask", "label", "labels", "annotation", "segmentation", "segmentation_mask", "semantic_segmentation")


@data_format("parquet", tasks=["segmentation"], looks_like="*.parquet of images and masks", keys=["labels"], order=60)
def read_parquet(root: Path, config: SegDataConfig) -> MaskLayout | None:
    splits: dict[str, list[MaskRecord]] = defaultdict(list)
    for path in (files := label_files(root, config.labels, ".parquet")):
        records = splits[split_in_path(path, root)]
        with checking(path):
            folder, name = _unpacked(path), path.relative_to(root).with_suffix("").as_posix()
            for row in range(len(list(folder.iterdir())) // 2):
                records.append(MaskRecord(f"{name}/{row:06d}", folder / f"row-{row}-image", folder / f"row-{row}-mask"))
    return with_table(MaskLayout(splits, sources=files), root, config) if splits else None


def _unpacked(path: Path) -> Path:
    """Reading one row means reading its whole group, so shuffled training needs the rows as files."""
    status = path.stat()
    entry = cache_entry("parquet", str(path), status.st_size, status.st_mtime_ns) / path.name

    def unpack(folder: Path) -> None:
        if not has_room(status.st_size):
            raise InputError(f"There is no room to unpack {path}; set RAYTRAIN_JOBS_CACHE to a larger disk.")
        folder.mkdir()
        with path.open("rb") as file:
            table = pq.ParquetFile(file)
            columns = _columns(table.schema_arrow, path)
            batches = table.iter_batches(32, columns=list(columns.values()))
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                for kind, column in columns.items():
                    content = row[column]["bytes"] if isinstance(row[column], dict) else row[column]
                    if not content:
                        fix = "embed the files, or drop the row"
                        raise InputError(f"{path}, row {number}, has no bytes in {column}; {fix}.")
                    (folder / f"row-{number}-{kind}").write_bytes(content)

    with explained((pa.ArrowException, OSError), f"Cannot unpack {path}", "download or export it again"):
        fill_once(entry, entry.is_dir, unpack)
    return entry


def _columns(schema: pa.Schema, path: Path) -> dict[str, str]:
    def holds_files(kind: pa.DataType) -> bool:
        is_binary = kind in (pa.binary(), pa.large_binary())
        return kind.get_field_index("bytes") >= 0 if pa.types.is_struct(kind) else is_binary

    pictures = {field.name.lower(): field.name for field in schema if holds_files(field.type)}
    image = next((pictures.pop(name) for name in _IMAGE_COLUMNS if name in pictures), None)
    masks = [pictures[name] for name in _MASK_COLUMNS if name in pictures] or list(pictures.values())
    if image is None or len(masks) != 1:
        names = ", ".join(schema.names)
        raise InputError(f"{path} has the columns {names}; it needs pictures in one `image` and one `mask`.")
    return {"image": image, "mask": masks[0]}
