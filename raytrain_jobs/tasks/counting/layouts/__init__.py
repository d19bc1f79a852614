"""Recognises a data set's layout, and reads its head points."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.layouts import points_csv, published, tools
from raytrain_jobs.tasks.counting.records import Layout, Record, as_points
from raytrain_jobs.vision.layouts import Reader, own_records, recognise, refuse_unused_keys

_READERS = {
    "shanghaitech": Reader(published.read_shanghaitech, "train_data/images/ and train_data/ground-truth/"),
    "qnrf": Reader(published.read_qnrf, "Train/, with a *_ann.mat beside each image"),
    "nwpu": Reader(published.read_nwpu, "images/ or images_part1/, and mats/ or jsons/"),
    "jhu": Reader(published.read_jhu, "train/images/ and train/gt/"),
    "preprocessed": Reader(published.read_preprocessed, "train/images/ and train/labels/*.npy"),
    "cvat": Reader(tools.read_cvat, "images, and an XML export with points"),
    "labelme": Reader(tools.read_labelme, "a JSON file with shapes for each image"),
    "coco": Reader(tools.read_coco_points, "images, and a JSON file with keypoints or boxes"),
    "csv": Reader(points_csv.read, "images, and a CSV file with the columns image, x and y"),
}
_FORMATS_OF_KEYS = {"labels": ("cvat", "coco", "csv"), "categories": ("cvat", "labelme", "coco")}


def read_layout(job: CountingJob, root: Path) -> Layout:
    def own_record(name: str, image: Path, entry: Mapping[str, Any]) -> Record:
        return Record(name, image, as_points(entry["points"]))

    if job.data.factory:
        format, splits = "auto", own_records(job, root, own_record)
    else:
        format, splits = recognise(root, job.data, _READERS)
    unused = tuple(key for key, formats in _FORMATS_OF_KEYS.items() if format not in formats)
    refuse_unused_keys(job.data, unused, format)
    return Layout(splits, format)
