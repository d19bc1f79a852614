"""Rendering's data: it reads and checks the cameras, and settles where the scene is."""

import zlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchvision.utils import draw_keypoints

from raytrain_jobs.config.text_files import read_bytes
from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.registry import Entry, read_data
from raytrain_jobs.data.sample_cache import SampleCache
from raytrain_jobs.data.scan import check_pixels, read_each, scan
from raytrain_jobs.data.validation import assume, fault
from raytrain_jobs.engine.task import Batch, Samples, Suggestions, TaskData
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import face_forward, fit_ndc, focus_of
from raytrain_jobs.tasks.rendering.config import NeuralBody, RenderDataConfig, RenderingJob
from raytrain_jobs.tasks.rendering.device_rays import DeviceRays
from raytrain_jobs.tasks.rendering.formats.transforms import frame_camera
from raytrain_jobs.tasks.rendering.pixels import colour_picture, draw_rays, in_silhouette, load_picture, whole_view
from raytrain_jobs.tasks.rendering.views import PERSON_KEYS, SceneLayout, View, pick_views, with_validation

_LEAST_SIDE = 11  # SSIM's window
_LEAST_VERTICES_IN_MASK = 0.5
_VIEWS_CHECKED_QUICKLY = 16


class RenderingData(TaskData[RenderingJob]):
    """A training sample is N rays of a view: `origins`, `directions` and `colours`, [N, 3]. A scored one is all."""

    @cached_property
    def layout(self) -> SceneLayout:
        format, found = read_data("rendering", self.job, self.root, SceneLayout, _own_view)
        format.refuse_unused(self.job.data, ["holdout_every"] if "frames" in format.keys else PERSON_KEYS)
        layout = found if isinstance(found, SceneLayout) else SceneLayout(with_validation(found, self.job.data))  # type: ignore[arg-type]
        return replace(layout, format=format.name)

    def records(self, split: str) -> list[View]:
        return pick_views(self.layout, split, self.job.data)

    def resolved_job(self) -> RenderingJob:
        resolve_scene(job := self.job.model_copy(deep=True), self.layout)
        return job

    def check(self) -> None:
        splits, views = self.layout.splits, self.records("all")
        check_pixels(self.job.data.root, {of: [v.image for v in splits[of] if v.image.is_file()] for of in splits})
        check_cameras(splits.get("test", []), self.job.data)
        check_masks(views)
        whole = [view for view in views if view.image.is_file() and (not view.mask or view.mask.is_file())]
        read_each("Loading views", whole, lambda view: bool(load_picture(view, self.job.data)), lambda view: view.image)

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
        return suggest(self.layout, self.records("train"))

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


def _own_view(name: str, folder: Path, entry: Entry) -> View:
    height, width = upright_size(image := folder / entry["image"])
    camera, mask = frame_camera(dict(entry), width, height), folder / entry["mask"] if entry.get("mask") else None
    return View(name, image, replace(camera, lens=camera.lens.resized(width, height)), mask)


def resolve_scene(job: RenderingJob, layout: SceneLayout) -> None:
    """Settles the background, and for a still scene its space, box and near plane."""
    config, views = job.data, pick_views(layout, "train", job.data)
    check_cameras(views + pick_views(layout, "val", config), config)
    check_masks(views[:_VIEWS_CHECKED_QUICKLY])
    if config.background == "auto":
        config.background = "white" if layout.background == "white" else "black"
    poses = {view.pose.frame: view.pose for view in views if view.pose}
    if isinstance(job.model, NeuralBody):
        if len({len(pose.vertices) for pose in poses.values()}) != 1:
            raise InputError(
                f"model.name is neural_body, which needs the same number of posed vertices in every frame, and "
                f"{config.root} does not have them; for a still scene, set model.name=grid."
            )
        config.warp = None
        return
    if len(poses) > 1:
        raise InputError(
            f"model.name is {job.model.name}, but {config.root} has a moving person; set model.name=neural_body, "
            "or pick one frame with data.frames=[0,0]."
        )
    cameras = [view.camera for view in views if view.camera.is_rigid] or [view.camera for view in views]
    if config.warp == "auto":
        config.warp = None
        if layout.depths and config.box == "auto" and face_forward(cameras, layout.depths[0]):
            nearest = layout.depths[0] if config.near == "auto" else config.near or layout.depths[0]
            matrix, box = fit_ndc(cameras, nearest)
            config.warp = [[float(f"{value:.6g}") for value in row] for row in matrix.round(9)]
            config.box, config.near = box.round(4).tolist(), 0.0
            assume("All cameras face one way, so the field is laid out in perspective, up to infinity (data.warp).")
    focus, distance = focus_of(cameras)
    if config.box == "auto":
        around = next(iter(poses.values())).box.numpy() if poses else focus + distance * np.array([[-1], [1]])
        config.box = np.round(layout.box or around.astype(float), 4).tolist()
    if config.near == "auto":
        guess = 0.8 * layout.depths[0] if layout.depths else distance / 5
        config.near = float(f"{guess:.4g}") if layout.near is None else layout.near


def check_cameras(views: list[View], config: RenderDataConfig) -> None:
    for view in views:
        lens = view.camera.lens.scaled(config.scale)
        if min(lens.width, lens.height) < _LEAST_SIDE:
            size = f"{lens.width} x {lens.height}"
            raise InputError(f"data.scale is {config.scale}, which leaves {size} pixels; raise it.")
        if not view.camera.is_rigid:
            problem = f"The pose of {view.image} is not rigid: it stretches, shears or mirrors"
            fault(view.image, f"{problem}; correct its rotation.")
        for path in (view.image, view.mask):
            if path and not path.is_file():
                fault(path, f"{path} is missing; restore it, or leave its view out.")


def check_masks(views: list[View]) -> None:
    def check(view: View) -> None:
        locate = in_silhouette(view)  # which reads a scene's mask too
        if view.pose is None:
            return
        in_sight, inside = locate(view.pose.vertices.numpy())  # a close camera sees only part of a body
        if (share := inside.sum() / max(1, in_sight.sum())) < _LEAST_VERTICES_IN_MASK:
            raise InputError(
                f"Only {share:.0%} of the body's vertices fall inside {view.mask}; check the units "
                "(vertices in metres, and ZJU-MoCap's T in millimetres), "
                "the order of the cameras and the frame numbers."
            )

    masked = [view for view in views if view.mask and view.mask.is_file()]
    read_each("Reading masks", masked, check, lambda view: cast(Path, view.mask))


def view_checksums(views: list[View], config: RenderDataConfig) -> dict[str, int]:
    """A view's labels are its photograph, its mask and its poses. Those are rounded, as machines compute them apart."""

    def files_of(view: View) -> list[Path]:
        return [view.image, view.mask] if view.mask else [view.image]

    def of_files(view: View) -> int:
        return zlib.crc32(b"".join(map(read_bytes, files_of(view))))

    def of_poses(view: View) -> np.ndarray:
        camera, lens = view.camera, view.camera.lens
        optics = [lens.fx, lens.fy, lens.cx, lens.cy, *lens.distortion]
        parts: list[ArrayLike] = [camera.rotation, camera.translation, optics]
        parts += [view.pose.vertices.numpy()] if view.pose else []
        return np.rint(np.concatenate([np.ravel(part) for part in parts]) * 1e4).astype(np.int64)

    files = scan("Reading views", config.root, views, of_files, files_of)
    return {view.name: zlib.crc32(of_poses(view).data, start) for view, start in zip(views, files, strict=True)}


def suggest(layout: SceneLayout, views: list[View]) -> Suggestions:
    has_gpu, lens = torch.cuda.is_available(), views[0].camera.lens
    frames = len({view.pose.frame for view in views if view.pose})
    scale = 1.0
    while scale * max(lens.width, lens.height) > (1024 if has_gpu else 512):
        scale /= 2
    common: Suggestions = {"data.format": (layout.format, ""), "data.scale": (scale, "resizes images and intrinsics")}
    if not frames:
        return common | {
            "model.name": ("grid", "or nerf"),
            "loss.distortion": (0.0 if layout.background == "white" else 0.01, "against floaters in photographs"),
            "train.steps": (3000, ""),
            "train.batch_size": (4096, "rays, over all workers"),
        }
    common |= {"data.val_frame_step": (max(1, frames // 4), ""), "model.name": ("neural_body", "")}
    if has_gpu:
        return common | {"train.epochs": (400, "of 500 steps")}
    return common | {
        "model.voxel_size": (0.01, "a size for CPUs; jobs/rendering/zju-mocap.yaml has the full one"),
        "model.widths": ([16, 16, 32, 32], ""),
        "model.layers": ([0, 1, 1, 1], ""),
        "model.head_width": (64, ""),
        "model.skip_empty": (True, ""),
        "optimizer.lr": (0.005, ""),
        "schedule.name": ("cosine", ""),
        "train.steps": (3000, ""),
        "train.batch_size": (1536, "rays, over all workers"),
    }
