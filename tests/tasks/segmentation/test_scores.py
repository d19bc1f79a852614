import numpy as np
import pytest
import torch
from scipy import ndimage

from raytrain_jobs.engine.evaluation import add_totals
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.segmentation.masks import IGNORED


def band(mask, distance):
    """As in the Boundary IoU paper's code: so many erosions by 3 x 3, with nothing beyond the image."""
    return mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)), iterations=distance)


def test_dice_and_boundary_iou_are_summed_over_images_of_any_size():
    training = build_task({"task": "segmentation", "data": {"root": ".", "classes": list("abcd")}}).training
    random, totals, sums = np.random.RandomState(0), {}, np.zeros((4, 3))
    for size, distance in (((90, 120), 3), ((7, 200), 4), ((9, 9), 1)):
        fields = ndimage.gaussian_filter(random.randn(2, 4, *size), (0, 0, 8, 8))
        labels, predicted = fields[0].argmax(0) - 1, (fields[0] + fields[1] / 2)[1:].argmax(0)
        logits = torch.eye(4)[torch.from_numpy(predicted)].permute(2, 0, 1)[None]
        batch = {"image": logits, "mask": torch.from_numpy(labels).short()[None]}
        totals = add_totals(totals, training.tally(training.evaluate(lambda image: image, batch).output, batch))
        for label in range(3):
            true, found = labels == label, (predicted == label) & (labels != IGNORED)
            bands = band(true, distance), band(found, distance)
            shared, either = np.logical_and(*bands).sum(), np.logical_or(*bands).sum()
            sums[:, label] += 2 * (true & found).sum(), true.sum() + found.sum(), shared, either
    summary = training.summarise(totals)
    for column, metric, expected in (
        ("dice", "mdice", sums[0] / sums[1]),
        ("boundary_iou",) * 2 + (sums[2] / sums[3],),
    ):
        assert [row[column] for row in summary.table] == pytest.approx([*expected, None])
        assert summary.metrics[metric] == pytest.approx(expected.mean())

    of_crops = training.tally(training.step(lambda image: image, batch).output, batch)
    assert of_crops.keys() == {"confusion", "samples"}  # what checkpoints of every release hold
