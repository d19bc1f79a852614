"""Binds rendering's parts to the loop's contract."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.config.loading import require_data_folder
from raytrain_jobs.engine.task import Batch, Headline, Samples, StepResult, Summary, Task, Totals
from raytrain_jobs.tasks.rendering import data, metrics, pictures
from raytrain_jobs.tasks.rendering.config import NeuralBody, RenderingJob
from raytrain_jobs.tasks.rendering.layouts import read_layout
from raytrain_jobs.tasks.rendering.mesh import write_mesh
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.prediction import render_cameras, render_orbit
from raytrain_jobs.tasks.rendering.records import Layout, Pose, View
from raytrain_jobs.tasks.rendering.volume import composite, spread

_NO_BETTER_THAN_BLANK = (
    "The renders are no better than a blank image. The usual causes are camera axes (a transforms file needs "
    "camera-to-world poses with x right, y up and z backward), units (ZJU-MoCap has T in millimetres and vertices "
    "in metres), a data.box that misses the scene, and too few steps."
)


class RenderingTask(Task[RenderingJob]):
    job_type = RenderingJob
    headline = Headline("psnr", higher_is_better=True)
    pictures_every_scored_sample = True
    export_formats = ("mesh",)

    @cached_property
    def _layout(self) -> Layout:
        require_data_folder(self.job)
        return read_layout(self.job.data)

    def _views(self, split: str) -> list[View]:
        return data.pick_views(self._layout, split, self.job.data)

    def _poses(self) -> list[Pose | None]:
        """Of each frame. A still scene has one moment, and needs no data for it."""
        if not isinstance(self.job.model, NeuralBody):
            return [None]
        return list({view.pose.frame: view.pose for view in self._views("train") if view.pose}.values())

    def resolve(self) -> None:
        data.resolve_scene(self.job, self._layout)

    @property
    def samples_per_micro_batch(self) -> int:
        """What the loop shuffles is views; each gives an equal part of the micro-batch's rays."""
        return cast(int, self.job.data.views_per_micro_batch)

    def training_samples(self) -> Samples:
        views, rays = self._views("train"), self.job.micro_batch_size // self.samples_per_micro_batch
        return Samples([view.name for view in views], data.TrainingRays(views, self.job.data, rays))

    def scoring_samples(self, split: str) -> Samples:
        views = self._views(split)
        return Samples([view.name for view in views], lambda index: data.whole_view(views[index], self.job.data))

    def collate(self, samples: list[Batch]) -> Batch:
        return {
            key: value if key == "meta" else torch.cat([s[key] for s in samples]) for key, value in samples[0].items()
        }

    def build_model(self, first_start: bool) -> nn.Module:
        return Renderer(self.job, self._views("train") if first_start else [])

    def parameter_groups(self, model: Renderer) -> dict[str, Iterable[nn.Parameter]]:
        return model.field.groups()

    def adapt(self, model: Renderer, step: int) -> None:
        model.field.adapt(step)

    def step(self, model: Renderer, batch: Batch) -> StepResult:
        posed = model.field.pose(batch["meta"]["pose"])
        passes = model.field.trace(batch["origins"], batch["directions"], posed)
        outputs = [composite(traced, model.background) for traced in reversed(passes)]
        errors = [F.mse_loss(output["rgb_map"], batch["colours"]) for output in outputs]
        regulariser = None
        if weight := self.job.loss.distortion:
            regulariser = weight * spread(passes[-1]) / model.rig.axes[2].norm()  # in camera distances
        return StepResult(
            outputs[0],
            torch.stack(errors).sum(),
            dict(zip(("img_loss", "img_loss0"), errors, strict=False)),
            {"rays": pictures.ray_swatches(outputs[0]["rgb_map"], batch["colours"])},
            regulariser,
        )

    def evaluate(self, model: Renderer, batch: Batch) -> StepResult:
        maps = model.render_view(batch["meta"]["camera"], batch["meta"]["pose"])
        error = F.mse_loss(maps["rgb_map"][batch["scored"]], batch["colours"][batch["scored"]])
        return StepResult(maps, error, {"img_loss": error})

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

    def predict(self, model: Renderer, source: Path, out: Path) -> Iterator[Path]:
        return render_cameras(model, self.job.data, source, self._poses(), out)

    def orbit(self, model: Renderer, out: Path) -> Iterator[Path]:
        return render_orbit(model, self._poses(), out)

    def export(self, model: Renderer, format: str, out: Path) -> Iterator[Path]:
        """A path ending in .ply gets the scene, or a person's first frame. Any other is a folder for all frames."""
        poses, is_file = self._poses(), out.suffix.lower() == ".ply"
        for pose in poses[:1] if is_file else poses:
            path = (
                out
                if is_file
                else out / (f"frame{self.job.data.first_frame + pose.frame:04d}.ply" if pose else "mesh.ply")
            )
            write_mesh(model.field, self.job, [v for v in self._views("train") if v.pose is pose] if pose else [], path)
            yield path
