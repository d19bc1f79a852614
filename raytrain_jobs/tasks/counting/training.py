"""Counting's training: the step, and MAE, RMSE and NAE as sums and counts."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor

from raytrain_jobs.data.bands import as_picture
from raytrain_jobs.engine.kernels import full_float32
from raytrain_jobs.engine.task import Batch, Headline, StepResult, Summary, Totals, named_loss
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.tasks.common.labelled_images import BackboneTraining
from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.data import CountingData
from raytrain_jobs.tasks.counting.model import Head, build_head, build_model
from raytrain_jobs.tasks.counting.points import density_overlay


class CountingTraining(BackboneTraining[CountingJob]):
    """A step's output is the density, [B, 1, h, w], whose sum is the count."""

    data: CountingData
    headline = Headline("mae", higher_is_better=False)
    class_keys = ("model.bins", "model.head", "model.reduction")

    @cached_property
    def _head(self) -> Head:
        return build_head(self.job.model, self.job.loss)

    def build_model(self, first_start: bool) -> nn.Module:
        model = build_model(self.job, self._head, self.wants_pretrained(first_start))
        if first_start:
            model.get_parameter("cls.bias").data.copy_(self._head.first_bias(self.data.histogram))
        return model

    def infer(self, model: nn.Module, images: Tensor) -> Tensor:
        return infer(model, images, self.job.model, self.job.model.reduction)

    def scored(self, maps: Tensor, batch: Batch) -> StepResult:
        density, outputs = maps[:, :1], maps[:, 1:]
        with full_float32(maps.device):  # the transport's constants vanish in float16, and TF32 would blur its plan
            if self.own_loss:
                loss, parts = named_loss(self.own_loss(density, batch["blocks"], batch["points"]))
            else:
                loss, parts = self._head.loss(outputs, density, batch["blocks"], batch["points"])
        return StepResult(density.detach(), loss, parts)

    def tally(self, output: Tensor, batch: Batch) -> Totals:
        predicted, labelled = (maps.double().sum(dim=(1, 2, 3)) for maps in (output, batch["blocks"]))
        totals = tally_errors(predicted, labelled) | {"predicted": predicted.sum(), "labelled": labelled.sum()}
        # The constant guess is for whole images, not for training crops.
        return totals | (tally_errors(batch["guess"], labelled, "baseline_") if "guess" in batch else {})

    def summarise(self, totals: Totals) -> Summary:
        metrics, baseline = summarise_errors(totals), summarise_errors(totals, "baseline_")
        guess = f"always {self.job.data.baseline_count:.1f}"
        table = [{"predictor": "model", **metrics}, {"predictor": guess, **baseline}]
        warning = None
        if baseline.get("mae") and not metrics["mae"] < baseline["mae"]:
            warning = (
                f"The MAE of {metrics['mae']:.3g} is no better than the {baseline['mae']:.3g} of guessing {guess}. "
                "The likely causes are points that miss their objects (see the sheet of `raytrain-jobs check`), "
                "too few steps, or an optimizer.lr that is too high."
            )
        return Summary(metrics | {f"baseline_{name}": value for name, value in baseline.items()}, table, warning)

    def score_sample(self, totals: Totals) -> dict[str, float]:
        labelled, predicted, error = (float(totals[name]) for name in ("labelled", "predicted", "absolute"))
        return {"count": int(labelled), "predicted": predicted, "mae": error}

    def preview(self, output: Tensor, batch: Batch) -> Tensor:
        """The labels and the prediction, side by side."""
        maps = {"labelled": batch["blocks"][0, 0], "predicted": output[0, 0]}
        pictures = (
            density_overlay(
                as_picture(batch["image"][0]), density, self.job.model.reduction, f"{name} {density.sum():.1f}"
            )
            for name, density in maps.items()
        )
        return torch.cat([pil_to_tensor(picture) for picture in pictures], dim=2)


def tally_errors(predicted: Tensor, labelled: Tensor, prefix: str = "") -> Totals:
    """Both are [B], float64."""
    errors, occupied = (predicted - labelled).abs(), labelled > 0
    sums = {
        "images": labelled.new_full((), len(labelled)),
        "occupied_images": occupied.sum(),
        "absolute": errors.sum(),
        "squared": errors.square().sum(),
        "relative": (errors * occupied / labelled.clamp(min=1)).sum(),
    }
    return {prefix + name: value for name, value in sums.items()}


def summarise_errors(totals: Totals, prefix: str = "") -> dict[str, float]:
    """NAE is over the images that have people."""
    sums = {name.removeprefix(prefix): float(value) for name, value in totals.items() if name.startswith(prefix)}
    if "images" not in sums:
        return {}
    metrics = {"mae": sums["absolute"] / sums["images"], "rmse": math.sqrt(sums["squared"] / sums["images"])}
    return metrics | ({"nae": sums["relative"] / sums["occupied_images"]} if sums["occupied_images"] else {})
