"""Generated crowds, as images with a CSV of points, and a job that learns them."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from raytrain_jobs.storage.folder import csv_bytes

_SIDE = 128


def write_data(root: Path, train_count: int = 96, val_count: int = 16) -> None:
    random, rows = np.random.RandomState(0), []
    (root / "images").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train_count), ("val", val_count)):
        for index in range(count):
            name = f"{split}-{index:03d}.png"
            points = random.uniform(2, _SIDE - 2, (random.randint(0, 60), 2)).round(1).tolist()
            _draw_crowd(points, random).save(root / "images" / name)
            rows += [{"image": name, "x": x, "y": y, "split": split} for x, y in points or [("", "")]]
    (root / "points.csv").write_bytes(csv_bytes(rows))


def _draw_crowd(points: list[list[float]], random: np.random.RandomState) -> Image.Image:
    ground = random.normal(random.uniform(130, 190), 12, (_SIDE, _SIDE, 3))
    image = Image.fromarray(ground.clip(0, 255).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for x, y in points:
        pen.rounded_rectangle((x - 3, y + 2, x + 3, y + 11), 2, fill=tuple(random.randint(80, 256, 3).tolist()))
    for x, y in points:
        pen.circle((x, y), 2, fill=(40, 30, 25))
    return image


def job(root: str) -> dict[str, Any]:
    return {
        "data": {"root": root, "augment": {"crop": 96, "scale": [0.9, 1.1]}},
        "model": {"backbone": "test_resnet", "pretrained": False, "stages": 3, "decoder": [32]},
        "optimizer": {"name": "adam", "lr": 0.005},
        "train": {"steps": 200, "batch_size": 8, "micro_batch_size": 4, "validate_every": 100},
    }


def baseline(root: Path, metrics: dict[str, float]) -> float:
    """The validation MAE of always guessing the training mean."""
    return metrics["baseline_mae"]
