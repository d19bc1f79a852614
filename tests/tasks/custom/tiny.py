"""The examples of jobs/custom that only train and score, for the suite that every model joins."""

import numpy as np
from PIL import Image

_TRAIN = {"steps": 8, "batch_size": 8, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"}


def _write_rare_class(root):
    """Six times as many red pictures as green ones."""
    for number in range(42):
        colour = int(number % 7 == 0 if number < 28 else number % 2)
        pixels = np.random.RandomState(number).randint(0, 200, (32, 32, 3), np.uint8)
        pixels[..., colour] += 25
        folder = root / ("train" if number < 28 else "val") / ("red", "green")[colour]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def _write_boxes(root):
    """Red and blue squares in VOC's layout, from none to three an image."""
    random = np.random.RandomState(0)
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for number in range(23):
        pixels, objects = np.full((64, 64, 3), 128, np.uint8), ""
        for cell in random.permutation(4)[: number % 4]:
            x, y = 32 * np.array([cell % 2, cell // 2]) + random.randint(2, 7, 2)
            name = random.choice(["red", "blue"])
            pixels[y : y + 24, x : x + 24] = (255, 0, 0) if name == "red" else (0, 0, 255)
            box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + 24}</xmax><ymax>{y + 24}</ymax>"
            objects += f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"
        Image.fromarray(pixels).save(root / f"JPEGImages/{number}.jpg", quality=95)
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>{objects}</annotation>")
    for split, numbers in (("train", range(16)), ("val", range(16, 23))):
        (root / f"ImageSets/Main/{split}.txt").write_text("".join(f"{number}\n" for number in numbers))


def _moved_job(root):
    return {
        "task": "moved:Photos",
        "data": {"root": root},
        "model": {"options": {"classes": 2}},
        "optimizer": {"factory": "moved:optimizer", "lr": 0.002},
        "schedule": {"factory": "moved:scheduler"},
        "train": _TRAIN,
    }


def _detector_job(root):
    return {
        "task": "jobs.custom.detect:Detect",
        "data": {"root": root, "classes": ["red", "blue"]},
        "model": {"backbone": "test_resnet", "pretrained": False, "size": 64, "anchors": [24], "proposals": 8},
        "optimizer": {"lr": 0.003},
        "schedule": {"name": "one_cycle"},
        "train": _TRAIN | {"batch_size": 6},
    }


JOBS = {"moved": _moved_job, "detector": _detector_job}
DATA = {"moved": _write_rare_class, "detector": _write_boxes}
LEARNED = {
    "moved": (30, lambda metrics, data: metrics["auroc"] > 0.999 and metrics["accuracy"] > 0.8),
    "detector": (50, lambda metrics, data: metrics["map_50"] > 0.7),
}
