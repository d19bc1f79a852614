"""Recognises a data set's layout, and pairs its images with their masks."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain_jobs.tasks.segmentation.config import SegmentationJob
from raytrain_jobs.tasks.segmentation.layouts import ade20k, cityscapes, coco, folders, parquet, voc
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.layouts import Reader, own_records, recognise, refuse_unused_keys

_READERS = {
    "camvid": Reader(folders.read_camvid, "train/ and trainannot/"),
    "voc": Reader(voc.read, "JPEGImages/, and SegmentationClass/ or SegmentationClassAug/"),
    "cityscapes": Reader(cityscapes.read, "leftImg8bit/ and gtFine/"),
    "ade20k": Reader(ade20k.read, "images/ and annotations/, with files named ADE_*"),
    "folders": Reader(folders.read, "images/ and masks/, with train/ and val/ above or below them if there are splits"),
    "parquet": Reader(parquet.read, "*.parquet, with an image and a mask column"),
    "coco": Reader(coco.read, "images, and a JSON file with polygons or run lengths"),
}


def read_layout(job: SegmentationJob, root: Path) -> Layout:
    def own_record(name: str, image: Path, entry: Mapping[str, Any]) -> Record:
        return Record(name, image, root / entry["mask"])

    if job.data.factory:
        format, layout = "auto", Layout(own_records(job, root, own_record))
    else:
        format, layout = recognise(root, job.data, _READERS)
    has_colours = format in ("folders", "voc") and layout.depends_on
    refuse_unused_keys(job.data, () if format in ("coco", "parquet") else ("labels",), format)
    refuse_unused_keys(job.data, () if has_colours else ("unknown_colors",), format)
    return replace(layout, format=format)
