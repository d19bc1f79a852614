"""Further segmentation jobs for the suite that every model joins."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from raytrain_jobs.tasks.segmentation import demo
from tests.shards import write_shard

_AUGMENT = {"crop": 48, "rare_class_sampling": 0.5, "rotate90": 1.0, "elastic": 2.0, "gaussian_noise": 0.02}


def _vit_job(model, **optimizer):
    return lambda root: {
        "task": "segmentation",
        "data": {"root": root, "augment": _AUGMENT},
        "model": {"backbone": "test_vit", "pretrained": False, **model},
        "optimizer": {"name": "adamw", "lr": 0.005, **optimizer},
        "train": {"steps": 8, "batch_size": 6, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"},
    }


def _demo_files(root, split):
    """The demo's images and masks, which lie beside the data that is made of them."""
    if not (plain := Path(f"{root}-plain")).exists():
        demo.write_data(plain, train_count=24, val_count=4)
    return [(image, plain / "masks" / split / image.name) for image in sorted((plain / "images" / split).iterdir())]


def _write_shards(root):
    for split in ("train", "val"):
        samples = [(image.read_bytes(), mask.read_bytes()) for image, mask in _demo_files(root, split)]
        for start in range(0, len(samples), 5):
            write_shard(root / f"{split}-{start:02d}.tar", samples[start : start + 5])


def _write_rasters(root):
    for split in ("train", "val"):
        for folder, files in zip(("images", "masks"), zip(*_demo_files(root, split), strict=True), strict=True):
            halves = np.split(np.array([Image.open(file) for file in files]), 2)
            (root / folder / split).mkdir(parents=True)
            tifffile.imwrite(root / folder / split / "scene.tif", np.vstack([*map(np.hstack, halves)]), tile=(64, 64))


def _large_data_job(data, **train):
    def job(root):
        values = _vit_job({"architecture": "linear", "freeze_backbone": True}, lr=0.03)(root)
        return values | {"data": values["data"] | data, "train": values["train"] | train}

    return job


def _beats_baseline_of_plain(metrics, data):
    return _beats_baseline(0.2)(metrics, Path(f"{data}-plain"))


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
    "shards": _large_data_job({"stream": True, "classes": list(demo.CLASSES)}, shuffle_blocks=2),
    "windows": _large_data_job({"tile": 96}),
}
"""By name: a function from the data's folder to the job."""
DATA = dict.fromkeys(JOBS, lambda root: demo.write_data(root, train_count=24, val_count=3))
DATA |= {"shards": _write_shards, "windows": _write_rasters}
"""By name: a function that writes the data into a folder."""
LEARNED = {"vit_conv": (30, _beats_baseline(0.4)), "vit_linear": (30, _beats_baseline(0.2))}
LEARNED |= dict.fromkeys(["shards", "windows"], (30, _beats_baseline_of_plain))
"""By name: the steps to take, and a test of the metrics and the data's folder."""
