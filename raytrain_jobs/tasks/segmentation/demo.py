"""Generated scenes of shapes, as plain image and mask folders, and a job that learns them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from raytrain_jobs.tasks.segmentation.training import confusion_matrix, summarise_confusion

CLASSES = ["ground", "disc", "box", "triangle"]
_COLOURS = np.array([[110, 120, 110], [205, 80, 70], [70, 110, 205], [215, 190, 70]])
_SIDE = 96


def write_data(root: Path, train_count: int = 96, val_count: int = 16) -> None:
    random = np.random.RandomState(0)
    for split, count in (("train", train_count), ("val", val_count)):
        for index in range(count):
            for folder, picture in zip(("images", "masks"), _draw_scene(random), strict=True):
                (root / folder / split).mkdir(parents=True, exist_ok=True)
                picture.save(root / folder / split / f"{split}-{index:03d}.png")


def _draw_scene(random: np.random.RandomState) -> tuple[Image.Image, Image.Image]:
    mask = Image.new("L", (_SIDE, _SIDE))
    pen = ImageDraw.Draw(mask)
    for label in random.permutation([1, 2, 3]).tolist():
        circle = (*random.randint(16, _SIDE - 16, size=2).tolist(), random.randint(16, 28))
        pen.regular_polygon(circle, {1: 32, 2: 4, 3: 3}[label], rotation=random.randint(360), fill=label)
    colours = _COLOURS + random.normal(0, 18, _COLOURS.shape)
    pixels = colours[np.asarray(mask)] + random.normal(0, 22, (_SIDE, _SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


def job(root: str) -> dict[str, Any]:
    return {
        "data": {"root": root, "classes": CLASSES, "augment": {"crop": _SIDE}},
        "model": {"backbone": "test_resnet", "pretrained": False, "head_channels": 32},
        "optimizer": {"name": "adamw", "lr": 0.005},
        "train": {"steps": 200, "batch_size": 8, "micro_batch_size": 4, "validate_every": 100},
    }


def baseline(root: Path, metrics: dict[str, float]) -> float:
    """The validation mIoU of calling everything ground."""
    masks = [np.array(Image.open(path)) for path in sorted((root / "masks" / "val").glob("*.png"))]
    labels = torch.from_numpy(np.concatenate([mask.ravel() for mask in masks])).long()
    confusion = confusion_matrix(labels, torch.zeros_like(labels), len(CLASSES))
    return summarise_confusion(confusion, CLASSES).metrics["miou"]
