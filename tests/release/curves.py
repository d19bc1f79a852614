"""A tiny job for each task, head and field, and what it learns.

python -m tests.release.curves > tests/fixtures/release-VERSION/curves.json
"""

import json
import tempfile
from pathlib import Path

import raytrain_jobs
from tests.support import REPOSITORY, TINY_JOBS, history, write_tiny_data

FIXTURES = REPOSITORY / "tests/fixtures/release-0.1.1"

# SGD, since Adam turns another processor's rounding of a gradient near zero into a whole step.
_COMMON = ["train.steps=6", "run.log_every=1", "run.workers=0", "run.gpu=false", "run.cpus=1"]
CASES = {
    # A higher rate, or batch norm over two pooled images, would magnify rounding too.
    "deeplabv3": ("segmentation", 0.002, "train.micro_batch_size=8"),
    "fpn": (
        "segmentation",
        0.005,
        "model={architecture: fpn, backbone: test_resnet, pretrained: false}",
        "loss={dice: 0.5, focal: 1}",
    ),
    "classification": ("counting", 0.0002),
    "regression": ("counting", 0.0002, "model.head=regression"),
    "zip": ("counting", 0.0002, "model.head=zip"),
    "grid": ("rendering", 100.0, "loss.distortion=0.01"),
    "nerf": ("nerf", 0.1),
    "neural_body": ("body", 0.1),
    "own task": ("custom", 0.05, "task=mine:Colours", "model={}", "data.size=8"),
    "own segmentation parts": (
        "segmentation",
        0.05,
        "model={factory: 'mine:segmenter', options: {width: 6}}",
        "loss={factory: 'mine:pixel_loss'}",
        "data.factory=mine:masks",
        "data.augment={factory: 'mine:corner', options: {side: 40}}",
    ),
    "own counting parts": ("counting", 0.001, "model={factory: 'mine:features'}", "loss={factory: 'mine:count_loss'}"),
    "own rendering parts": (
        "nerf",
        0.1,
        "model={factory: 'mine:Field', samples: 8, fine_samples: 0}",
        "loss={factory: 'mine:colour_loss'}",
    ),
}


def train(case, data_of, storage):
    name, lr, *overrides = CASES[case]
    job = TINY_JOBS[name](str(data_of(name))) | {"name": case, "optimizer": {"name": "sgd", "lr": lr}}
    return raytrain_jobs.train(job, *_COMMON, *overrides, f"run.storage={storage}", f"run.code=[{FIXTURES}]")


def learned(result):
    curves = {name: [value for _, value in history(result.run, "train", name)] for name in ("loss", "gradient_norm")}
    return curves | {"metrics": result.metrics}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in {case[0] for case in CASES.values()}:
            write_tiny_data(name, Path(folder, name))
        results = {case: learned(train(case, Path(folder).joinpath, Path(folder, "runs"))) for case in CASES}
    print(json.dumps(results, indent=1))
