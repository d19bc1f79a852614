"""Binds rendering's parts to the loop's contract."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.utils import draw_keypoints

from raytrain_jobs.engine.task import Batch, Headline, Samples, StepResult, Suggestions, Summary, Totals
from raytrain_jobs.tasks.rendering import data, metrics, pictures, scene
from raytrain_jobs.tasks.rendering.config import Grid, RenderingJob
from raytrain_jobs.tasks.rendering.layouts import read_layout
from raytrain_jobs.tasks.rendering.layouts.transforms import reading_frame
from raytrain_jobs.tasks.rendering.losses import image_loss, spread
from raytrain_jobs.tasks.rendering.mesh import MESH_FORMATS, write_mesh
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.prediction import render_cameras, render_orbit, shot_of
from raytrain_jobs.tasks.rendering.records import Layout, View
from raytrain_jobs.tasks.rendering.starter import suggest
from raytrain_jobs.tasks.rendering.volume import composite
from raytrain_jobs.vision.camera_task import CameraTask
from raytrain_jobs.vision.checks import check_pixels
from raytrain_jobs.vision.scan import read_each

_NO_BETTER_THAN_BLANK = (
    "The renders are no better than a blank image. The usual causes are camera axes (a transforms file needs "
    "camera-to-world poses with x right, y up and z backward), units (ZJU-MoCap has T in millimetres and vertices "
    "in metres), a data.box that misses the scene, and too few steps."
)


class RenderingTask(CameraTask[RenderingJob]):
    job_type = RenderingJob
    headline = Headline("psnr", higher_is_better=True)
    pictures_every_scored_sample = True
    export_formats = ("mesh",)

    @cached_property
    def layout(self) -> Layout:
        return read_layout(self.job, self.root)

    def records(self, split: str) -> list[View]:
        return data.pick_views(self.layout, split, self.job.data)

    def resolve(self) -> None:
        scene.resolve_scene(self.job, self.layout)

    def check(self) -> None:
        splits = self.layout.splits
        check_pixels(
            self.job.data.root, {name: [v.image for v in views if v.image.is_file()] for name, views in splits.items()}
        )
        scene.check_cameras(splits.get("test", []), self.job.data)
        scene.check_masks(self.records("all"))
        whole = [
            view for view in self.records("all") if view.image.is_file() and (not view.mask or view.mask.is_file())
        ]
        read_each(
            "Loading views", whole, lambda view: bool(data.load_picture(view, self.job.data)), lambda view: view.image
        )

    def label_checksums(self) -> dict[str, dict[str, int]]:
        return {split: scene.view_checksums(self.records(split), self.job.data) for split in ("train", "val")}

    def statistics(self) -> list[dict[str, Any]]:
        return scene.view_table(self.layout, self.job.data)

    def draw_sample(self, sample: Batch) -> Tensor:
        """The view that the rays come from, with a person's vertices."""
        view = next(view for view in self.records("train") if view.name == sample["meta"]["view"])
        picture = data.load_picture(view, self.job.data)
        image = pictures.colour_picture(picture.colours / 255, picture.camera.lens.width).contiguous()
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
        picture = self.remembered(lambda index: data.load_picture(views[index], self.job.data))
        return Samples([v.name for v in views], lambda i: data.draw_rays(views[i], picture(i), rays, self.job.data))

    def scoring_samples(self, split: str) -> Samples:
        views = self.records(split)
        return Samples([view.name for view in views], lambda index: data.whole_view(views[index], self.job.data))

    def collate(self, samples: list[Batch]) -> Batch:
        return {
            key: value if key == "meta" else torch.cat([s[key] for s in samples]) for key, value in samples[0].items()
        }

    def build_model(self, first_start: bool) -> nn.Module:
        if not first_start:
            return Renderer(self.job, [])
        return Renderer(self.job, self.records("train"), self.layout.depths[1] if self.layout.depths else None)

    def transferable(self, model: Renderer, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        field = {name.removeprefix("field."): tensor for name, tensor in tensors.items() if name.startswith("field.")}
        if isinstance(self.job.model, Grid) and field.keys() == model.field.state_dict().keys():
            model.field.load_state_dict(field)  # which takes the size that it has grown to
        return {f"field.{name}": tensor for name, tensor in field.items()}

    def parameter_groups(self, model: Renderer) -> dict[str, Iterable[nn.Parameter]]:
        return model.field.groups()

    def adapt(self, model: Renderer, step: int) -> None:
        model.field.adapt(step)

    def step(self, model: Renderer, batch: Batch) -> StepResult:
        posed = model.field.pose(batch["meta"]["pose"])
        passes = model.field.trace(*model.in_field(batch["origins"], batch["directions"]), posed)
        outputs = [composite(traced, model.background) for traced in reversed(passes)]
        regulariser = None
        if weight := self.job.loss.distortion:
            distance = model.rig.axes[2].norm() if model.warp is None else 1
            regulariser = weight * spread(passes[-1]) / distance
        loss, parts = image_loss([output["rgb_map"] for output in outputs], batch["colours"], self.own_loss)
        swatches = pictures.ray_swatches(outputs[0]["rgb_map"], batch["colours"])
        return StepResult(outputs[0], loss, parts, {"rays": swatches}, regulariser)

    def evaluate(self, model: Renderer, batch: Batch) -> StepResult:
        maps = model.render_view(batch["meta"]["camera"], batch["meta"]["pose"])
        scored = batch["scored"]
        return StepResult(maps, *image_loss([maps["rgb_map"][scored]], batch["colours"][scored], self.own_loss))

    def tally(self, output: dict[str, Tensor], batch: Batch) -> Totals:
        if "scored" not in batch:  # training rays
            squares = (output["rgb_map"] - batch["colours"]).square()
            return {"ray_squares": squares.sum().double(), "ray_values": squares.new_full((), squares.numel()).double()}
        lens = batch["meta"]["camera"].lens
        images = (
            values.cpu().unflatten(0, (lens.height, lens.width)).numpy()
            for values in (output["rgb_map"].clamp(0, 1).double(), batch["colours"].double(), batch["scored"])
        )
        score = metrics.person_scores if batch["meta"]["pose"] else metrics.scene_scores
        scores = score(*images, data.background_value(self.job.data)) | {"views": 1.0}  # type: ignore[call-arg]
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in scores.items()}

    def summarise(self, totals: Totals) -> Summary:
        if "views" not in totals:
            return Summary({"psnr": metrics.psnr(float(totals["ray_squares"] / totals["ray_values"]))})
        means = {name: float(total / totals["views"]) for name, total in totals.items() if name != "views"}
        # In a photograph, one flat colour already beats the background.
        learned = means["psnr"] > max(means["blank_psnr"], means.pop("flat_psnr")) + 1
        table = [
            {"image": "rendered", "psnr": means["psnr"], "ssim": means["ssim"]},
            {"image": "blank", "psnr": means["blank_psnr"]},
        ]
        return Summary(means, table, None if learned else _NO_BETTER_THAN_BLANK)

    def preview(self, output: dict[str, Tensor], batch: Batch) -> Tensor:
        """The truth, the render and its depth, side by side."""
        lens = batch["meta"]["camera"].lens
        colours = [pictures.colour_picture(values, lens.width) for values in (batch["colours"], output["rgb_map"])]
        return torch.cat([*colours, pictures.depth_picture(output, lens)], dim=2)

    def predict_camera(self, model: Renderer, camera: dict[str, Any]) -> dict[str, Any]:
        with reading_frame("The camera", 0):
            shot, pose = shot_of(model, self.job.data, camera)
        maps, size = model.render_view(shot, pose), (shot.lens.height, shot.lens.width)
        image = pictures.colour_picture(maps["rgb_map"], shot.lens.width).permute(1, 2, 0)
        return {"image": image, "depth": maps["depth_map"].view(size), "opacity": maps["acc_map"].view(size)}

    def predict(self, model: Renderer, source: Path, out: Path) -> Iterator[Path]:
        return render_cameras(model, self.job.data, source, out)

    def orbit(self, model: Renderer, out: Path) -> Iterator[Path]:
        return render_orbit(model, out)

    def export(self, model: Renderer, format: str, out: Path) -> Iterator[Path]:
        """A mesh file's name gets the scene, or a person's first frame. Any other is a folder for all frames."""
        poses, is_file = model.rig.poses(), out.suffix[1:].lower() in MESH_FORMATS and not out.is_dir()
        for pose in poses[:1] if is_file else poses:
            name = f"frame{self.job.data.first_frame + pose.frame:04d}.ply" if pose else "mesh.ply"
            views = (
                [view for view in self.records("train") if view.pose and view.pose.frame == pose.frame] if pose else []
            )
            write_mesh(model.field, self.job, views, out if is_file else out / name)
            yield out if is_file else out / name
