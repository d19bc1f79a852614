"""Rendering's training: the step, the losses, and PSNR and SSIM."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from skimage.metrics import structural_similarity
from torch import Tensor, nn

from raytrain_jobs.engine import task
from raytrain_jobs.engine.task import Batch, Headline, StepResult, Summary, TaskTraining, Totals
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.config import Grid, RenderingJob
from raytrain_jobs.tasks.rendering.data import RenderingData
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.pixels import colour_picture, depth_picture, ray_swatches
from raytrain_jobs.tasks.rendering.views import background_value
from raytrain_jobs.tasks.rendering.volume import Traced, composite

_BOX_WINDOW = 7


_NO_BETTER_THAN_BLANK = (
    "The renders are no better than a blank image. The usual causes are camera axes or inverted poses (data.poses; a "
    "transforms file needs camera-to-world poses with x right, y up and z backward), units (ZJU-MoCap has T in "
    "millimetres and vertices in metres), photographs that are turned against their poses (data.exif), a data.box "
    "that misses the scene, and too few steps."
)


class ViewTraining(TaskTraining[RenderingJob]):
    """The scores of rendered views. Those are maps by pixel: `rgb_map`, [N, 3], and `acc_map` and `depth_map`, [N]."""

    data: RenderingData
    headline = Headline("psnr", higher_is_better=True)
    pictures_every_scored_sample = True

    def require_same_origin(self, changed: set[str]) -> None:
        if "data.origin" in changed and isinstance(origin := self.job.data.origin, list):
            raise InputError(f"data.origin is {origin}, and model.init_from has another; set it to that one, or null.")

    def tally(self, output: dict[str, Tensor], batch: Batch) -> Totals:
        lens = batch["meta"]["camera"].lens
        maps = (output["rgb_map"].clamp(0, 1).double(), batch["colours"].double(), batch["scored"])
        images = (values.cpu().unflatten(0, (lens.height, lens.width)).numpy() for values in maps)
        score = person_scores if batch["meta"]["pose"] else scene_scores
        scores = score(*images, background_value(self.job.data)) | {"views": 1.0}  # type: ignore[call-arg]
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in scores.items()}

    def summarise(self, totals: Totals) -> Summary:
        if "views" not in totals:
            return Summary({"psnr": psnr(float(totals["ray_squares"] / totals["ray_values"]))})
        means = {name: float(total / totals["views"]) for name, total in totals.items() if name != "views"}
        # In a photograph, one flat colour already beats the background.
        learned = means["psnr"] > max(means["blank_psnr"], means.pop("flat_psnr")) + 1
        rendered = {"image": "rendered", "psnr": means["psnr"], "ssim": means["ssim"]}
        table = [rendered, {"image": "blank", "psnr": means["blank_psnr"]}]
        return Summary(means, table, None if learned else _NO_BETTER_THAN_BLANK)

    def preview(self, output: dict[str, Tensor], batch: Batch) -> Tensor:
        """The truth, the render and its depth, side by side."""
        lens = batch["meta"]["camera"].lens
        colours = [colour_picture(values, lens.width) for values in (batch["colours"], output["rgb_map"])]
        return torch.cat([*colours, depth_picture(output, lens)], dim=2)


class RenderingTraining(ViewTraining):
    """Of a field. A step's output is maps by ray."""

    def build_model(self, first_start: bool) -> nn.Module:
        if not first_start:
            return Renderer(self.job, [])
        depths = self.data.layout.depths
        return Renderer(self.job, self.data.records("train"), depths[1] if depths else None)

    def transferable(self, model: Renderer, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        self.require_same_origin(changed)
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
            regulariser = weight * distortion_loss(passes[-1]) / distance
        loss, parts = image_loss([output["rgb_map"] for output in outputs], batch["colours"], self.own_loss)
        swatches = ray_swatches(outputs[0]["rgb_map"], batch["colours"])
        return StepResult(outputs[0], loss, parts, {"rays": swatches}, regulariser)

    def evaluate(self, model: Renderer, batch: Batch) -> StepResult:
        maps = model.render_view(batch["meta"]["camera"], batch["meta"]["pose"])
        scored = batch["scored"]
        return StepResult(maps, *image_loss([maps["rgb_map"][scored]], batch["colours"][scored], self.own_loss))

    def tally(self, output: dict[str, Tensor], batch: Batch) -> Totals:
        if "scored" in batch:
            return super().tally(output, batch)
        squares = (output["rgb_map"] - batch["colours"]).square()
        return {"ray_squares": squares.sum().double(), "ray_values": squares.new_full((), squares.numel()).double()}


def image_loss(passes: list[Tensor], truth: Tensor, own: Callable[..., Any] | None) -> tuple[Tensor, dict[str, Tensor]]:
    """The colours of each pass, [N, 3], with the final one first, to their summed error and its parts."""
    errors, parts = zip(*(task.named_loss((own or F.mse_loss)(colours, truth)) for colours in passes), strict=True)
    named = dict(zip(("img_loss", "img_loss0"), errors, strict=False))
    return torch.stack(errors).sum(), task.with_losses(named, parts[0])


def distortion_loss(traced: Traced) -> Tensor:
    """The mean over rays of sum(w_i w_j |t_i - t_j|), which is least when a ray's weight is in one place."""
    moments = traced.weights * traced.depths
    return 2 * (moments * traced.weights.cumsum(1) - traced.weights * moments.cumsum(1)).sum(1).mean()


def psnr(mse: float) -> float:
    return -10 * math.log10(max(mse, 1e-10))


def _psnr_over(mask: np.ndarray, rendered: np.ndarray | float, truth: np.ndarray) -> float:
    return psnr(float(np.square(rendered - truth)[mask].mean()))


def _blank_scores(truth: np.ndarray, mask: np.ndarray, background: float) -> dict[str, float]:
    flat = truth[mask].mean(0)
    return {"blank_psnr": _psnr_over(mask, background, truth), "flat_psnr": _psnr_over(mask, flat, truth)}


def scene_scores(rendered: np.ndarray, truth: np.ndarray, mask: np.ndarray, background: float) -> dict[str, float]:
    """Of images, [H, W, 3] in 0..1, where `mask`, [H, W], is true. SSIM has a Gaussian window."""
    window = {"gaussian_weights": True, "use_sample_covariance": False}
    compared = np.where(mask[..., None], rendered, truth)
    _, local = structural_similarity(compared, truth, data_range=1, channel_axis=2, full=True, **window)
    inner = (slice(5, -5),) * 2
    ssim = local[inner][mask[inner]].mean() if mask[inner].any() else local[mask].mean()
    return {"psnr": _psnr_over(mask, rendered, truth), "ssim": float(ssim)} | _blank_scores(truth, mask, background)


def person_scores(rendered: np.ndarray, truth: np.ndarray, box: np.ndarray, background: float) -> dict[str, float]:
    """Neural Body's convention: over the pixels whose rays hit the body's box.

    Its published SSIM takes the range of colours to be 2, which inflates it: that is `ssim_range2`.
    """
    canvases = [np.where(box[..., None], image, background) for image in (rendered, truth)]
    crop = tuple(_extent(box.max(axis=axis)) for axis in (1, 0))

    def ssim(part: tuple[slice, ...], data_range: int) -> float:
        pair = (canvas[part] for canvas in canvases)
        return float(structural_similarity(*pair, data_range=data_range, channel_axis=2))

    return {
        "psnr": _psnr_over(box, rendered, truth),
        "ssim": ssim(crop, 1),
        "ssim_range2": ssim(crop, 2),
        "whole_psnr": _psnr_over(np.ones_like(box), *canvases),
        "whole_ssim_range2": ssim((), 2),
    } | _blank_scores(truth, box, background)


def _extent(marked: np.ndarray) -> slice:
    """From the first marked place to the last, and no narrower than SSIM's window."""
    places = marked.nonzero()[0]
    start = min(places[0], len(marked) - _BOX_WINDOW)
    return slice(start, max(places[-1] + 1, start + _BOX_WINDOW))
