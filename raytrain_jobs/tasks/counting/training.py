"""Counting's training: the step, and what it hands to the scores."""

from functools import cached_property, reduce

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor

from raytrain_jobs.engine.evaluation import add_totals
from raytrain_jobs.engine.kernels import full_float32
from raytrain_jobs.engine.task import Batch, Headline, StepResult, Summary, Totals, named_loss
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.tasks.common.backbone_training import BackboneTraining
from raytrain_jobs.tasks.counting import scores
from raytrain_jobs.tasks.counting.clip_text import embed_prompts
from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.data import CountingData
from raytrain_jobs.tasks.counting.localisation import find_points
from raytrain_jobs.tasks.counting.losses import Terms
from raytrain_jobs.tasks.counting.model import Head, build_head, build_model
from raytrain_jobs.tasks.counting.pictures import density_overlay


class CountingTraining(BackboneTraining[CountingJob]):
    """A step's output is the density maps, [B, maps, h, w], whose sums are the counts."""

    data: CountingData
    headline = Headline("mae", higher_is_better=False)
    class_keys = ("model.bins", "model.head", "model.reduction", "model.text_encoder", "model.prompt_type")

    @cached_property
    def _head(self) -> Head:
        return build_head(self.job.model, self.job.loss)

    def build_model(self, first_start: bool) -> nn.Module:
        model = build_model(self.job, self._head, self.wants_pretrained(first_start))
        if first_start and self.job.model.head == "clip":
            model.get_buffer("cls.text").copy_(embed_prompts(self.job))
        elif first_start:
            model.get_parameter("cls.bias").data.copy_(torch.cat([*map(self._head.first_bias, self.data.histograms)]))
        return model

    def transferable(self, model: nn.Module, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        has_other_maps = self.job.data.by_category and "data.categories" in changed
        return super().transferable(model, tensors, changed | {*self.class_keys} if has_other_maps else changed)

    def infer(self, model: nn.Module, images: Tensor) -> Tensor:
        return infer(model, images, self.job.model, self.job.model.reduction)

    def scored(self, maps: Tensor, batch: Batch) -> StepResult:
        density, outputs = maps[:, : self.job.data.density_maps], maps[:, self.job.data.density_maps :]
        with full_float32(maps.device):  # the transport's constants vanish in float16, and TF32 would blur its plan
            if self.own_loss:
                points = [torch.cat(of_image) for of_image in batch["points"]]
                loss, parts = named_loss(self.own_loss(density, batch["blocks"], points))
            else:
                loss, parts = self._loss(density, outputs, batch)
        return StepResult(density.detach(), loss, parts)

    def _loss(self, density: Tensor, outputs: Tensor, batch: Batch) -> Terms:
        """Summed over the maps."""
        points = [list(of_map) for of_map in zip(*batch["points"], strict=True)]
        maps = outputs.split(self._head.channels, dim=1), density.split(1, dim=1), batch["blocks"].split(1, dim=1)
        losses, parts = zip(*map(self._head.loss, *maps, points), strict=True)
        return reduce(torch.add, losses), reduce(add_totals, parts)

    def tally(self, output: Tensor, batch: Batch) -> Totals:
        predicted, labelled = (maps.double().sum(dim=(2, 3)).squeeze(1) for maps in (output, batch["blocks"]))
        guess = batch.get("guess")
        if self.job.model.whole_counts and guess is not None:
            predicted, guess = predicted.round(), guess.round()
        totals = scores.tally_counts(predicted, labelled, guess)
        # Only whole images have a guess. Training crops get no points either, for which a GPU would have to wait.
        if "guess" in batch:
            totals |= scores.tally_points(self._points(output, batch), batch["points"][0], self.job.data.match_radius)
        return totals

    def _points(self, output: Tensor, batch: Batch) -> list[Tensor]:
        return [find_points(one, self.job.model.reduction, batch["image"].shape[-2:]) for one in output[0].cpu()]

    def summarise(self, totals: Totals) -> Summary:
        return scores.summarise(totals, self.job.data, self.job.model.whole_counts)

    def score_sample(self, totals: Totals) -> dict[str, float]:
        return scores.sample_row(totals, self.job.data.category_names)

    def preview(self, output: Tensor, batch: Batch) -> Tensor:
        """The labels and the prediction, side by side."""
        sides = {"labelled": (batch["blocks"], batch["points"][0]), "predicted": (output, self._points(output, batch))}
        pictures = []
        for side, (density, points) in sides.items():
            titles = [f"{side} {name}" for name in self.job.data.category_names] or [side]
            pictures.append(density_overlay(batch["image"][0], density[0], self.job.model.reduction, points, titles))
        return torch.cat([pil_to_tensor(picture) for picture in pictures], dim=2)
