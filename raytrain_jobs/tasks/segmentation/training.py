"""Segmentation's training: the step, the losses and the metrics."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain_jobs.data.bands import as_picture
from raytrain_jobs.engine.task import Batch, Headline, StepResult, Summary, Totals, named_loss
from raytrain_jobs.errors import name_some
from raytrain_jobs.tasks.common.backbone_training import BackboneTraining
from raytrain_jobs.tasks.segmentation.boundaries import boundary_counts
from raytrain_jobs.tasks.segmentation.config import SegLossConfig, SegmentationJob
from raytrain_jobs.tasks.segmentation.masks import IGNORED, overlay
from raytrain_jobs.tasks.segmentation.model import best_classes, build_model, infer_logits

_TORCH_IGNORES = -100


class Prediction(NamedTuple):
    classes: Tensor
    """[B, H, W]"""
    is_of_crops: bool


class SegmentationTraining(BackboneTraining[SegmentationJob]):
    """A step's output is a `Prediction`."""

    headline = Headline("miou", higher_is_better=True)
    class_keys = ("data.classes",)

    @property
    def _class_count(self) -> int:
        return len(self.job.data.class_names)

    def build_model(self, first_start: bool) -> nn.Module:
        return build_model(self.job, self.wants_pretrained(first_start))

    def infer(self, model: nn.Module, images: Tensor) -> Tensor:
        return infer_logits(model, images, self.job.model)

    @property
    def most_scored_pixels(self) -> float:
        return super().most_scored_pixels / max(1, *self.job.model.scales) ** 2

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        return self.scored(model(batch["image"]), batch, is_of_crops=True)

    def scored(self, logits: Tensor, batch: Batch, is_of_crops: bool = False) -> StepResult:
        labels = batch["mask"].long()
        if self.own_loss:
            loss, terms = named_loss(self.own_loss(logits, labels.masked_fill(labels == IGNORED, _TORCH_IGNORES)))
        else:
            loss, terms = segmentation_loss(logits, labels, self.job.loss)
        return StepResult(Prediction(best_classes(logits.detach()), is_of_crops), loss, terms)

    def tally(self, output: Prediction, batch: Batch) -> Totals:
        confusion = confusion_matrix(batch["mask"].long(), output.classes, self._class_count)
        totals = {"confusion": confusion, "samples": confusion.new_full((), len(output.classes))}
        if not output.is_of_crops:  # the band's width follows from the whole image's size
            totals["boundaries"] = boundary_counts(batch["mask"], output.classes, self._class_count)
        return totals

    def summarise(self, totals: Totals) -> Summary:
        summary = summarise_confusion(totals["confusion"], self.job.data.class_names, totals.get("boundaries"))
        metrics = summary.metrics | {"total_samples": float(totals["samples"])}
        warning = _doubt(totals["confusion"], self.job.data.class_names, metrics.get("miou", 0))
        return replace(summary, metrics=metrics, warning=warning, confusion=totals["confusion"].tolist())

    def score_sample(self, totals: Totals) -> dict[str, float]:
        metrics = summarise_confusion(totals["confusion"], [], totals.get("boundaries")).metrics
        return {name: metrics[name] for name in ("miou", "overall_acc", "mdice", "boundary_iou") if name in metrics}

    def preview(self, output: Prediction, batch: Batch) -> Tensor:
        """The image, its labels and the prediction, side by side."""
        image, masks = as_picture(batch["image"][0].cpu()), (batch["mask"], output.classes)
        return torch.cat([image, *(overlay(image, mask[0], self._class_count) for mask in masks)], 2)


def segmentation_loss(logits: Tensor, labels: Tensor, config: SegLossConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """logits [B, C, H, W] and labels [B, H, W] to the weighted sum and its unweighted terms."""
    labelled, classes = labels != IGNORED, labels.clamp(min=0)
    log_probabilities = logits.log_softmax(dim=1)
    nll = -log_probabilities.gather(1, classes[:, None])[:, 0]
    weights = labelled.to(nll.dtype)
    if config.class_weights:
        weights = weights * torch.tensor(config.class_weights).to(weights, non_blocking=True)[classes]

    terms = {}
    if config.cross_entropy:
        terms["ce_loss"] = (config.cross_entropy, _reduce(nll, weights, config))
    if config.focal:
        doubt = (-torch.expm1(-nll)).clamp(min=1e-12)  # a power below 1 has no slope at 0
        terms["focal_loss"] = (config.focal, _reduce(doubt**config.focal_gamma * nll, weights, config))
    if config.dice:
        terms["dice_loss"] = (config.dice, _dice(log_probabilities.exp(), classes, labelled))
    total = torch.stack([weight * term for weight, term in terms.values()]).sum()
    return total, {name: term for name, (_, term) in terms.items()}


def _reduce(losses: Tensor, weights: Tensor, config: SegLossConfig) -> Tensor:
    weighted = losses * weights
    if config.reduction == "mean":
        weight = weights.sum()
        return weighted.sum() / torch.where(weight > 0, weight, 1)
    by_image = weighted.flatten(1)
    return by_image.topk(max(1, int(config.hard_fraction * by_image.shape[1])), sorted=False).values.mean()


def _dice(probabilities: Tensor, classes: Tensor, labelled: Tensor) -> Tensor:
    """One minus the soft Dice score of the batch, averaged over the classes that it has."""
    predicted, zeros = probabilities * labelled[:, None], probabilities.new_zeros(probabilities.shape[1])
    overlap = zeros.index_add(0, classes.flatten(), predicted.gather(1, classes[:, None]).flatten())
    truth_size = zeros.index_add(0, classes.flatten(), labelled.flatten().to(zeros))
    scores = 2 * overlap / (predicted.sum(dim=(0, 2, 3)) + truth_size).clamp(min=1)
    present = truth_size > 0
    return ((1 - scores) * present).sum() / present.sum().clamp(min=1)


def confusion_matrix(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """[label, prediction] pixel counts."""
    # Ignored pixels go to a spare cell: selecting the others, or bincount, would wait for a GPU.
    cells = torch.where(labels == IGNORED, class_count**2, labels * class_count + predictions).flatten()
    counts = cells.new_zeros(class_count**2 + 1).scatter_add_(0, cells, torch.ones_like(cells))
    return counts[:-1].view(class_count, class_count)


def summarise_confusion(confusion: Tensor, class_names: list[str], boundaries: Tensor | None = None) -> Summary:
    """Means are over the classes that the labels have, except precision, which is over all."""
    counts = confusion.double()
    labelled, predicted, correct = counts.sum(1), counts.sum(0), counts.diagonal()
    present = labelled > 0
    if not present.any():
        return Summary({})
    accuracy, precision = correct / labelled.clamp(min=1), correct / predicted.clamp(min=1)
    iou = correct / (labelled + predicted - correct).clamp(min=1)
    metrics = {
        "miou": iou[present].mean(),
        "overall_acc": correct.sum() / counts.sum(),
        "mean_acc": accuracy[present].mean(),
        "mean_precision": precision.mean(),
        "freqw_acc": (labelled * iou).sum() / counts.sum(),
    }
    columns = {"iou": iou, "dice": 2 * iou / (1 + iou)}
    metrics["mdice"] = columns["dice"][present].mean()
    if boundaries is not None:
        columns["boundary_iou"] = boundaries[0].double() / boundaries[1].clamp(min=1)
        metrics["boundary_iou"] = columns["boundary_iou"][present].mean()
    columns |= {"acc": accuracy, "precision": precision}
    table = [
        {"class": name}
        | {column: float(values[index]) if present[index] else None for column, values in columns.items()}
        | {"pixels": int(labelled[index])}
        for index, name in enumerate(class_names)
    ]
    return Summary({name: float(value) for name, value in metrics.items()}, table)


def _doubt(confusion: Tensor, class_names: list[str], miou: float) -> str | None:
    labelled, predicted = confusion.sum(1).tolist(), confusion.sum(0).tolist()
    if (present := sum(map(bool, labelled))) < 2:
        return None
    problems, baseline = [], max(labelled) / sum(labelled) / present
    if missed := [
        name for name, *pixels in zip(class_names, labelled, predicted, strict=True) if pixels[0] > pixels[1] == 0
    ]:
        problems.append(f"No pixel is predicted as {name_some(missed)}, which the labels have.")
    if miou <= baseline + 1e-9:
        commonest = class_names[labelled.index(max(labelled))]
        problems.append(f"The mIoU of {miou:.3f} is no better than the {baseline:.3f} of always guessing {commonest}.")
    causes = (
        "The likely causes are masks that are misread (see the sheet of `raytrain-jobs check`, data.mask_values and "
        "data.ignore), too few steps, or rare classes (try loss.dice=1 or loss.class_weights)."
    )
    return " ".join([*problems, causes]) if problems else None
