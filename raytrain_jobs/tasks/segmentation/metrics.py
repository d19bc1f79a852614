"""The original's streaming metrics, all from one confusion matrix."""

import torch
from torch import Tensor

from raytrain_jobs.engine.task import Summary
from raytrain_jobs.tasks.segmentation.masks import IGNORED


def confusion_matrix(labels: Tensor, predictions: Tensor, class_count: int) -> Tensor:
    """[label, prediction] pixel counts."""
    # Ignored pixels go to a spare cell: selecting the others, or bincount, would wait for a GPU.
    cells = torch.where(labels == IGNORED, class_count**2, labels * class_count + predictions).flatten()
    counts = cells.new_zeros(class_count**2 + 1).scatter_add_(0, cells, torch.ones_like(cells))
    return counts[:-1].view(class_count, class_count)


def summarise_confusion(confusion: Tensor, class_names: list[str]) -> Summary:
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
    columns = {"iou": iou, "acc": accuracy, "precision": precision}
    table = [
        {"class": name}
        | {column: float(values[index]) if present[index] else None for column, values in columns.items()}
        | {"pixels": int(labelled[index])}
        for index, name in enumerate(class_names)
    ]
    return Summary({name: float(value) for name, value in metrics.items()}, table)
