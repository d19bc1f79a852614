"""Further segmentation jobs for the suite that every model joins."""

from raytrain_jobs.tasks.segmentation import demo

_AUGMENT = {"crop": 48, "rare_class_sampling": 0.5, "rotate90": 1.0, "elastic": 2.0, "gaussian_noise": 0.02}


def _vit_job(model, **optimizer):
    return lambda root: {
        "task": "segmentation",
        "data": {"root": root, "augment": _AUGMENT},
        "model": {"backbone": "test_vit", "pretrained": False, **model},
        "optimizer": {"name": "adamw", "lr": 0.005, **optimizer},
        "train": {"steps": 8, "batch_size": 6, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"},
    }


def _beats_baseline(margin):
    return lambda metrics, data: metrics["miou"] > demo.baseline(data, metrics) + margin


JOBS = {
    "vit_conv": _vit_job(
        {"architecture": "conv", "head_channels": 16, "trainable_blocks": 2},
        layer_decay=0.5,
        weight_decay=0.05,
        decay_norms_and_biases=False,
    ),
    "vit_linear": _vit_job({"architecture": "linear", "freeze_backbone": True}, lr=0.03),
}
"""By name: a function from the data's folder to the job."""
DATA = dict.fromkeys(JOBS, lambda root: demo.write_data(root, train_count=24, val_count=3))
"""By name: a function that writes the data into a folder."""
LEARNED = {"vit_conv": (30, _beats_baseline(0.4)), "vit_linear": (30, _beats_baseline(0.2))}
"""By name: the steps to take, and a test of the metrics and the data's folder."""
