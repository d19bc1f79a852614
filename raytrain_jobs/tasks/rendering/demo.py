"""A generated scene of coloured balls, in the Blender layout, and a job that learns it."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

FIELD_OF_VIEW = 0.69
BALLS = [  # centre, radius, colour
    ((0.0, 0.0, 0.0), 0.6, (0.9, 0.25, 0.2)),
    ((0.75, 0.45, -0.2), 0.35, (0.2, 0.45, 0.9)),
    ((-0.5, 0.6, 0.45), 0.3, (0.95, 0.8, 0.2)),
    ((-0.3, -0.8, -0.25), 0.4, (0.25, 0.7, 0.35)),
]
_SUPERSAMPLING = 3


def write_data(root: Path, train_count: int = 32, val_count: int = 4, side: int = 64) -> None:
    random = np.random.RandomState(0)
    for split, count in (("train", train_count), ("val", val_count)):
        (root / split).mkdir(parents=True, exist_ok=True)
        frames = []
        for index in range(count):
            pose = looking_at_origin(2 * math.pi * (index + random.rand()) / count, random.uniform(-0.3, 1.0))
            photograph(pose, side, BALLS).save(root / split / f"r_{index}.png")
            frames.append({"file_path": f"./{split}/r_{index}", "transform_matrix": pose.tolist()})
        content = {"camera_angle_x": FIELD_OF_VIEW, "frames": frames}
        (root / f"transforms_{split}.json").write_text(json.dumps(content, indent=1))


def looking_at_origin(azimuth: float, elevation: float) -> np.ndarray:
    """Camera to world, with x right, y up and z backward."""
    back = np.array([math.cos(azimuth), math.sin(azimuth), math.tan(elevation)]) * math.cos(elevation)
    right = np.array([-math.sin(azimuth), math.cos(azimuth), 0])
    return np.vstack([np.column_stack([right, np.cross(back, right), back, 4 * back]), [0, 0, 0, 1]])


def photograph(pose: np.ndarray, side: int, balls: list[Any]) -> Image.Image:
    fine = side * _SUPERSAMPLING
    x, y = np.meshgrid(*[((np.arange(fine) + 0.5) / fine * 2 - 1) * math.tan(FIELD_OF_VIEW / 2)] * 2)
    rays = np.stack([x, -y, -np.ones_like(x)], axis=2) @ pose[:3, :3].T
    rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    nearest, pixels = np.full(x.shape, np.inf), np.zeros((fine, fine, 4))
    for centre, radius, colour in balls:
        offset = pose[:3, 3] - centre
        inside = (rays @ offset) ** 2 - offset @ offset + radius**2
        distance = -rays @ offset - np.sqrt(inside.clip(min=0))
        hit = (inside > 0) & (distance < nearest)
        normals = (offset + distance[hit, None] * rays[hit]) / radius
        shade = 0.65 + 0.25 * normals[:, 2:] + 0.1 * np.sign(np.sin(6 * normals[:, :1]))
        nearest[hit], pixels[hit] = distance[hit], np.hstack([shade * colour, np.ones_like(shade)])
    return Image.fromarray((255 * pixels).astype(np.uint8)).reduce(_SUPERSAMPLING)


def job(root: str) -> dict[str, Any]:
    return {
        "data": {"root": root},
        "model": {"name": "grid", "resolution": 24, "growth": [[100, 48]]},
        "train": {"steps": 300, "batch_size": 1024, "micro_batch_size": 512, "validate_every": 150},
    }


def baseline(root: Path, metrics: dict[str, float]) -> float:
    """The validation PSNR of a white image."""
    return metrics["blank_psnr"]
