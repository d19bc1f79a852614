"""Rendering's data: it reads and checks the views, and serves their rays."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torchvision.utils import draw_keypoints

from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.inventory import NamesItsFiles
from raytrain_jobs.data.paths import access_for, data_path
from raytrain_jobs.data.registry import Entry, UnknownLayout, read_data
from raytrain_jobs.data.sample_cache import SampleCache
from raytrain_jobs.data.skipping import faulty_samples
from raytrain_jobs.data.validation import assume, checking, current_report, warn
from raytrain_jobs.engine.task import Batch, PreparesInput, Samples, Suggestions, TaskData
from raytrain_jobs.tasks.rendering.checks import check_cameras, check_files, check_masks, view_checksums
from raytrain_jobs.tasks.rendering.config import RenderDataConfig, RenderingJob
from raytrain_jobs.tasks.rendering.device_rays import DeviceRays
from raytrain_jobs.tasks.rendering.formats.colmap import usual_models
from raytrain_jobs.tasks.rendering.frames import frame_camera
from raytrain_jobs.tasks.rendering.lenses import with_true_rays
from raytrain_jobs.tasks.rendering.masks import with_chosen_masks
from raytrain_jobs.tasks.rendering.pixels import colour_picture, draw_rays, load_picture, whole_view
from raytrain_jobs.tasks.rendering.recipes import suggest
from raytrain_jobs.tasks.rendering.scene import resolve_scene
from raytrain_jobs.tasks.rendering.views import PERSON_KEYS, SceneLayout, View, pick_views, with_validation

_VIEWS_CHECKED_QUICKLY = 16
_FORMAT_FILES = {"transforms": "transforms.json", "llff": "poses_bounds.npy"}


class RenderingData(TaskData[RenderingJob], NamesItsFiles, PreparesInput):
    """A training sample is N rays of a view: `origins`, `directions` and `colours`, [N, 3]. A scored one is all."""

    settled_keys = ("data.colmap_model", "data.exif", "data.origin")

    @cached_property
    def layout(self) -> SceneLayout:
        return self._read(self._left_out)

    @cached_property
    def _left_out(self) -> list[str]:
        if isinstance(names := self.job.data.skip_faulty, list):
            warn("Left out, as data.skip_faulty lists them", names)
            return names
        return faulty_samples(self.root, self._examine) if names else []

    def _examine(self) -> dict[str, list[Path]]:
        views = pick_views(layout := self._read([]), "all", self.job.data)
        unread: dict[str, list[Path]] = {name: [] for name in current_report().samples.values()}
        check_cameras(views, self.job.data)
        check_files(layout, self.job.data)
        return unread | {view.name: view.files for view in views}

    def _read(self, left_out: list[str]) -> SceneLayout:
        job = self.job.model_copy(deep=True)
        (config := job.data).skip_faulty = left_out
        format, found = read_data("rendering", job, self.root, SceneLayout, partial(_own_view, config))
        format.refuse_unused(config, [*PERSON_KEYS, *["holdout_every"] * ("frames" in format.keys)])
        format.refuse_unused(config, ["colmap_model"])
        if isinstance(found, SceneLayout):
            format.refuse_unused(config, ["exif", "masks", "poses"])
        else:
            splits = {split: [*filter(None, views)] for split, views in cast(dict[str, list[View]], found).items()}
            found = SceneLayout(with_validation(splits, config))
        layout = replace(found, format=format.name)
        _name_other_formats(layout)
        views = pick_views(layout, "all", config)
        if "frames" not in format.keys:
            views = with_chosen_masks(views, self.root, layout.folder or self.root, config)
        settled = iter(views if config.reading == 1 else map(_with_true_rays, views))
        return replace(layout, splits={split: [next(settled) for _ in of] for split, of in layout.splits.items()})

    def records(self, split: str) -> list[View]:
        return pick_views(self.layout, split, self.job.data)

    def resolved_job(self) -> RenderingJob:
        job, views = self.job.model_copy(deep=True), self.records("train")
        for key, value in self.layout.choices.items():
            setattr(job.data, key, value)
        if job.data.skip_faulty is True:
            job.data.skip_faulty = self._left_out
        check_cameras(views + self.records("val"), job.data)
        shares = check_masks(views[:_VIEWS_CHECKED_QUICKLY], job.data)
        if shares:
            kinds = ["black in a mask"] * any(view.mask for view in views)
            kinds += ["not black in a dynamic_mask_*.png"] * any(view.dynamic_mask for view in views)
            found = f"Masks leave {np.mean(shares):.1%} of a view's pixels to train and score on"
            assume(f"{found}: what is {' or '.join(kinds)} is left out. data.masks=null uses them all.")
        resolve_scene(job, self.layout)
        return job

    def check(self) -> None:
        check_cameras(self.layout.splits.get("test", []), self.job.data)
        check_files(self.layout, self.job.data)

    def files_used(self) -> Mapping[str, Iterable[Path]]:
        used = {"cameras and poses": list(self.layout.sources)}
        for split, views in self.layout.splits.items():
            used[f"{split} images"] = [view.image for view in views]
            used[f"{split} masks"] = [mask for view in views for mask in view.masks]
        return used

    def label_checksums(self) -> dict[str, dict[str, int]]:
        return {split: view_checksums(self.records(split), self.job.data) for split in ("train", "val")}

    def statistics(self) -> list[dict[str, Any]]:
        rows = []
        for split, views in self.layout.splits.items():
            lenses = [view.camera.lens.scaled(self.job.data.scale) for view in views]
            sizes = ", ".join(sorted({f"{lens.width} x {lens.height}" for lens in lenses})[:3])
            frames = len({view.pose.frame if view.pose else 0 for view in views})
            rows += [{"split": split, "views": len(views), "frames": frames, "size": sizes}] if views else []
        return rows

    def draw_sample(self, sample: Batch) -> Tensor:
        """The view that the rays come from, with a person's vertices."""
        view = next(view for view in self.records("train") if view.name == sample["meta"]["view"])
        picture = load_picture(view, self.job.data)
        image = colour_picture(picture.colours / 255, picture.camera.lens.width).contiguous()
        points = picture.camera.project(view.pose.vertices.numpy()[::8]) if view.pose else np.zeros((0, 2))
        return draw_keypoints(image, torch.from_numpy(points)[None], colors="red", radius=0)

    def suggest(self) -> Suggestions:
        return suggest(self.job, self.layout, self.records("train"))

    def prepare(self, job_file: Path) -> Path | None:
        from raytrain_jobs.tasks.rendering.capture.scene_folder import has_photographs, make_scene

        config = self.job.data
        if config.factory or config.format != "auto":
            return None
        source = data_path(config.root, access_for(self.job))
        if not source.is_file():
            try:
                self.layout  # noqa: B018
                return None
            except UnknownLayout:
                if not has_photographs(source):
                    raise
        return make_scene(source, job_file, self.job.run.local_cpus, config.skip_faulty is True)

    @property
    def samples_per_micro_batch(self) -> int:
        """What the loop shuffles is views; each gives an equal part of the micro-batch's rays."""
        return cast(int, self.job.data.views_per_micro_batch)

    def training_samples(self) -> Samples:
        views, rays = self.records("train"), self.job.micro_batch_size // self.samples_per_micro_batch
        picture = SampleCache(lambda index: load_picture(views[index], self.job.data), self.job.run.cache_mb)
        return Samples(
            [view.name for view in views],
            lambda index: draw_rays(views[index], picture(index), rays, self.job.data),
            cache=picture,
            on_device=DeviceRays(views, rays, self.job.data),
        )

    def scoring_samples(self, split: str) -> Samples:
        views = self.records(split)
        return Samples([view.name for view in views], lambda index: whole_view(views[index], self.job.data))

    def collate(self, samples: list[Batch]) -> Batch:
        first = samples[0]
        return {key: first[key] if key == "meta" else torch.cat([sample[key] for sample in samples]) for key in first}


def _own_view(config: RenderDataConfig, name: str, folder: Path, entry: Entry) -> View | None:
    if config.skips(name):
        return None
    with checking(image := folder / entry["image"], sample=name):
        height, width = upright_size(image, config.exif)
        camera = frame_camera(dict(entry), width, height, config)
        mask = folder / entry["mask"] if entry.get("mask") else None
        return View(name, image, replace(camera, lens=camera.lens.resized(width, height)), mask, exif=config.exif)
    return None


def _with_true_rays(view: View) -> View:
    lens = with_true_rays(view.camera.lens)
    return view if lens == view.camera.lens else replace(view, camera=replace(view.camera, lens=lens))


def _name_other_formats(layout: SceneLayout) -> None:
    if folder := layout.folder:
        others = [format for format, name in _FORMAT_FILES.items() if (folder / name).is_file()]
        for other in sorted({*others, *["colmap"] * bool(usual_models(folder))} - {layout.format}):
            assume(f"The cameras are read as {layout.format} data. The folder has others too: data.format={other}.")
