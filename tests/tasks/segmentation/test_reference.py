"""Against the outputs of the original trainer, and torch's own losses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from segmentation_models_pytorch.losses import DiceLoss

from raytrain_jobs.tasks.segmentation.config import SegLossConfig
from raytrain_jobs.tasks.segmentation.masks import IGNORED
from raytrain_jobs.tasks.segmentation.model import DeepLabV3Head
from raytrain_jobs.tasks.segmentation.training import confusion_matrix, segmentation_loss, summarise_confusion


def reference(shared, name):
    return {
        key: torch.from_numpy(value) for key, value in np.load(shared / f"reference/segmentation/{name}.npz").items()
    }


def loaded(labels):
    return labels.long().masked_fill(labels == 255, IGNORED)


@pytest.mark.parametrize("case", ["no_ignored", "some_ignored", "one_image_ignored", "sparse", "all_ignored"])
@pytest.mark.parametrize(("key", "reduction"), [("mean", "mean"), ("hnm", "hard_mining")])
def test_losses_and_gradients(shared, case, key, reduction):
    values = reference(shared, "losses")
    logits = values["logits"].requires_grad_()
    loss, _ = segmentation_loss(logits, loaded(values[f"{case}_labels"]), SegLossConfig(reduction=reduction))
    loss.backward()
    torch.testing.assert_close(loss, values[f"{case}_{key}_loss"].nan_to_num(0))  # the NaN is the original's fault
    torch.testing.assert_close(logits.grad, values[f"{case}_{key}_grad"])


def test_metrics(shared):
    values = reference(shared, "metrics")
    labels, predictions = loaded(values["labels"]), values["predictions"].long()
    confusion = sum(confusion_matrix(labels[part], predictions[part], 7) for part in (slice(2), slice(2, 5)))
    assert confusion.tolist() == values["confusion"].tolist()
    summary = summarise_confusion(confusion, list("abcdefg"))
    for name in ("miou", "overall_acc", "mean_acc", "mean_precision", "freqw_acc"):
        assert summary.metrics[name] == pytest.approx(float(values["mean_iou" if name == "miou" else name]), abs=1e-6)
    for column, key in (("iou", "class_iou"), ("acc", "class_acc"), ("precision", "class_prec")):
        np.testing.assert_allclose(np.array([row[column] for row in summary.table], float), values[key], atol=1e-6)


@pytest.mark.parametrize(("output", "window"), [("y_eval_window6", 6), ("y_eval_global", None), ("y_train", 6)])
def test_head(shared, output, window):
    values = reference(shared, "head")
    state = {f"branches.{index}.weight": values[f"branch{index}_weight"] for index in range(4)}
    state |= {f"{name}.weight": values[f"{name}_weight"] for name in ("project", "pool_in", "pool_project")}
    for norm in ("branch_norm", "pool_norm", "out_norm"):
        parts = {"weight": "scale", "bias": "shift", "running_mean": "mean", "running_var": "var"}
        state |= {f"{norm}.0.{ours}": values[f"{norm}_{theirs}"] for ours, theirs in parts.items()}
    head = DeepLabV3Head(4, 3, 5, stride=16, pool_window=window).double().train(output == "y_train")
    head.load_state_dict(state)
    torch.testing.assert_close(head(values["x"]), values[output])


def test_weights_focal_and_dice():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(2, 4, 5, 6, generator=generator), torch.randint(-1, 4, (2, 5, 6), generator=generator)
    weights = torch.tensor([0.1, 0.0, 0.2, 0.3])
    config = SegLossConfig(class_weights=weights.tolist(), cross_entropy=2, focal=3, focal_gamma=1.5, dice=4)
    total, terms = segmentation_loss(logits, labels, config)

    kept = labels != IGNORED
    right = logits.softmax(1).permute(0, 2, 3, 1)[kept][range(kept.sum()), labels[kept]]
    expected = {
        "ce_loss": F.cross_entropy(logits, labels, weights, ignore_index=IGNORED),
        "focal_loss": (weights[labels[kept]] * (1 - right) ** 1.5 * -right.log()).sum() / weights[labels[kept]].sum(),
        "dice_loss": DiceLoss("multiclass", ignore_index=IGNORED)(logits, labels),
    }
    torch.testing.assert_close(terms, expected)
    torch.testing.assert_close(total, 2 * expected["ce_loss"] + 3 * expected["focal_loss"] + 4 * expected["dice_loss"])
    assert segmentation_loss(logits, torch.full_like(labels, IGNORED), config)[0] == 0
