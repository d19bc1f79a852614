"""Further counting jobs for the suite that every model joins."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file

COLOURS = {"=red": (220, 30, 30), "blue": (30, 30, 220)}
SMALL_CLIP = {
    "embed_dim": 24,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 16, "layers": 1, "head_width": 16},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}


def write_clip(folder):
    """A random CLIP, in the files that open_clip reads."""
    import open_clip

    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": SMALL_CLIP}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(open_clip.CLIP(**SMALL_CLIP).state_dict(), folder / "open_clip_model.safetensors")


def _write_discs(root):
    """Red and blue discs, each in a cell of its own."""
    random, rows = np.random.RandomState(0), [("image", "x", "y", "category", "split")]
    (root / "images").mkdir(parents=True)
    for number in range(30):
        image, split = Image.new("RGB", (128, 96), (150, 150, 150)), "train" if number < 24 else "val"
        kinds = ["=red"] * random.randint(1, 7) + ["blue"] * random.randint(7)
        for cell, kind in zip(random.permutation(12), kinds, strict=False):
            x, y = (32 * np.array([cell % 4, cell // 4]) + random.randint(13, 20, 2)).tolist()
            ImageDraw.Draw(image).circle((x, y), 11, COLOURS[kind])
            rows.append((f"{number:02d}.png", x, y, kind, split))
        image.save(root / f"images/{number:02d}.png")
    with (root / "points.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def _write_discs_and_clip(root):
    _write_discs(root)
    write_clip(Path(f"{root}-text"))


def _clip_job(root):
    """It has all that the first counting job lacks: categories, a plain ViT, prompt tuning and the text head."""
    vit = {"backbone": "test_vit", "pretrained": False, "stages": 2, "freeze_backbone": True, "prompt_tokens": 2}
    return {
        "task": "counting",
        "data": {"root": root, "by_category": True, "match_radius": 16, "augment": {"crop": 96, "scale": [1.0, 1.0]}},
        "model": vit | {"head": "clip", "text_encoder": f"local-dir:{root}-text", "downscale": 2, "reduction": 32},
        "loss": {"ot_iterations": 5, "ot_regularisation": 160},
        "optimizer": {"name": "adam", "lr": 0.003},
        "train": {"steps": 8, "batch_size": 6, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"},
    }


def _pyramid_job(root):
    """A feature pyramid and whole counts, on crops near points of samples that are drawn by class."""
    augment = {"crop": 64, "scale": [1.0, 1.0], "near_points": 0.5, "blur_probability": 0.0, "noise_probability": 0.0}
    body = {"backbone": "test_resnet", "pretrained": False, "stages": 4, "pyramid": 16, "decoder": [16]}
    train = {"steps": 8, "batch_size": 6, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"}
    return {
        "task": "counting",
        "data": {"root": root, "by_category": True, "match_radius": 16, "augment": augment},
        "model": body | {"downscale": 2, "reduction": 16, "whole_counts": True},
        "loss": {"ot_weight": 0.0},
        "optimizer": {"name": "adam", "lr": 0.01},
        "train": train | {"sample_weights": "balanced"},
    }


def _has_learned(metrics, data):
    return metrics["mae"] < metrics["baseline_mae"] / 2 and metrics["f1"] > 0.6


JOBS = {"clip": _clip_job, "pyramid": _pyramid_job}
"""By name: a function from the data's folder to the job."""
DATA = {"clip": _write_discs_and_clip, "pyramid": _write_discs}
"""By name: a function that writes the data into a folder."""
LEARNED = {"clip": (70, _has_learned), "pyramid": (100, _has_learned)}
"""By name: the steps to take, and a test of the metrics and the data's folder."""
