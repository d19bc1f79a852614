"""Recognises a data set's layout, and reads its views."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderingJob
from raytrain_jobs.tasks.rendering.layouts import colmap, easymocap, llff, transforms, zju_mocap
from raytrain_jobs.tasks.rendering.layouts.holdout import with_validation
from raytrain_jobs.tasks.rendering.records import Layout, View
from raytrain_jobs.vision.images import upright_size
from raytrain_jobs.vision.layouts import Reader, own_records, recognise, refuse_unused_keys

_PERSON_KEYS = ("train_cameras", "frames", "val_frame_step", "silhouette_share", "boundary_band")
_READERS = {
    "blender": Reader(transforms.read_blender, "transforms_train.json"),
    "transforms": Reader(transforms.read_transforms, "transforms.json"),
    "colmap": Reader(colmap.read, "sparse/0/cameras.bin or cameras.txt, and images/"),
    "llff": Reader(llff.read, "poses_bounds.npy and images/"),
    "zju_mocap": Reader(zju_mocap.read, "annots.npy"),
    "easymocap": Reader(easymocap.read, "intri.yml and extri.yml"),
}


def read_layout(job: RenderingJob, root: Path) -> Layout:
    def own_record(name: str, image: Path, entry: Mapping[str, Any]) -> View:
        height, width = upright_size(image)
        camera = transforms.frame_camera(dict(entry), width, height)
        mask = root / entry["mask"] if entry.get("mask") else None
        return View(name, image, Camera(camera.lens.resized(width, height), camera.rotation, camera.translation), mask)

    if job.data.factory:
        format, layout = "auto", Layout(with_validation(own_records(job, root, own_record), job.data))
    else:
        format, layout = recognise(root, job.data, _READERS)
    refuse_unused_keys(job.data, ("holdout_every",) if format in ("zju_mocap", "easymocap") else _PERSON_KEYS, format)
    return replace(layout, format=format)
