"""Further segmentation jobs for the suite that every model joins."""

from raytrain_jobs.tasks.segmentation import demo


def _vit_job(model, **sections):
    return lambda root: {
        "task": "segmentation",
        "data": {"root": root, "augment": {"crop": 48}},
        "model": {"backbone": "test_vit", "pretrained": False, **model},
        "optimizer": {"name": "adamw", "lr": 0.005},
        "train": {"steps": 8, "batch_size": 6, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"},
        **sections,
    }


def _beats_baseline(margin):
    return lambda metrics, data: metrics["miou"] > demo.baseline(data, metrics) + margin


JOBS = {
    "vit_conv": _vit_job({"architecture": "conv", "head_channels": 16, "trainable_blocks": 2}),
}
"""By name: a function from the data's folder to the job."""
DATA = dict.fromkeys(JOBS, lambda root: demo.write_data(root, train_count=24, val_count=3))
"""By name: a function that writes the data into a folder."""
LEARNED = {"vit_conv": (50, _beats_baseline(0.4))}
"""By name: the steps to take, and a test of the metrics and the data's folder."""
