"""Cross-entropy with the original's two reductions, and optional focal and Dice terms."""

import torch
from torch import Tensor

from raytrain_jobs.tasks.segmentation.config import Loss
from raytrain_jobs.tasks.segmentation.masks import IGNORED


def segmentation_loss(logits: Tensor, labels: Tensor, config: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    """logits [B, C, H, W] and labels [B, H, W] to the weighted sum and its unweighted terms."""
    labelled, classes = labels != IGNORED, labels.clamp(min=0)
    log_probabilities = logits.log_softmax(dim=1)
    surprise = -log_probabilities.gather(1, classes[:, None])[:, 0]
    weights = labelled.to(surprise.dtype)
    if config.class_weights:
        weights = weights * torch.tensor(config.class_weights).to(weights, non_blocking=True)[classes]

    terms = {}
    if config.cross_entropy:
        terms["ce_loss"] = (config.cross_entropy, _reduce(surprise, weights, config))
    if config.focal:
        doubt = (-torch.expm1(-surprise)).clamp(min=1e-12)  # a power below 1 has no slope at 0
        terms["focal_loss"] = (config.focal, _reduce(doubt**config.focal_gamma * surprise, weights, config))
    if config.dice:
        terms["dice_loss"] = (config.dice, _dice(log_probabilities.exp(), classes, labelled))
    total = torch.stack([weight * term for weight, term in terms.values()]).sum()
    return total, {name: term for name, (_, term) in terms.items()}


def _reduce(losses: Tensor, weights: Tensor, config: Loss) -> Tensor:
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
