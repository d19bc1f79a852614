"""Small jobs, and ways to read a run folder without the package's own readers."""

import json
import os
import random
import signal
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from PIL import Image
from safetensors.torch import load_file

import raytrain_jobs
from raytrain_jobs.engine.loop import _Loop
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.engine.step import Stepper
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.counting import demo as counting_demo
from raytrain_jobs.tasks.rendering import demo as rendering_demo
from raytrain_jobs.tasks.segmentation import demo as segmentation_demo
from tests.person import write_person, write_snapshot
from tests.tasks.counting import tiny as more_counting
from tests.tasks.custom import tiny as more_custom
from tests.tasks.segmentation import tiny as more_segmentation

REPOSITORY = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "raytrain_jobs"]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
FAKE_AWS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}


def _segmentation_job(root):
    return {
        "task": "segmentation",
        "data": {"root": root, "augment": {"crop": 48, "color_jitter": 0.1}},
        "model": {"backbone": "test_resnet", "pretrained": False, "head_channels": 16},
        "loss": {"reduction": "hard_mining", "hard_fraction": 0.5},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "train": {"steps": 8, "batch_size": 8, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"},
    }


def _counting_job(root):
    return {
        "task": "counting",
        "data": {"root": root, "augment": {"crop": 64, "scale": [0.9, 1.1]}},
        "model": {"backbone": "test_resnet", "pretrained": False, "stages": 3, "decoder": [16]},
        "optimizer": {"name": "adam", "lr": 0.01},
        "train": {"steps": 8, "batch_size": 8, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"},
    }


def _rendering_job(model, lr):
    train = {"steps": 8, "batch_size": 512, "micro_batch_size": 128, "validate_every": 1000}
    return lambda root: {
        "task": "rendering",
        "data": {"root": root},
        "model": model,
        "optimizer": {"lr": lr},
        "train": train,
    }


_BODY = {"voxel_size": 0.06, "widths": [8, 8, 8], "layers": [1, 1, 1], "head_width": 16, "frame_code": 4, "samples": 16}


def _custom_job(root):
    return {
        "task": "jobs.custom.classify:Classify",
        "data": {"root": root, "size": 32},
        "model": {"backbone": "test_resnet", "pretrained": False},
        "optimizer": {"lr": 0.003},
        "train": {"steps": 8, "batch_size": 8, "micro_batch_size": 2, "validate_every": 100, "precision": "fp32"},
    }


TINY_JOBS = {
    "custom": _custom_job,
    "counting": _counting_job,
    "segmentation": _segmentation_job,
    "bands": _segmentation_job,
    "rendering": _rendering_job({"name": "grid", "resolution": 8, "growth": [[4, 12]]}, 0.3),
    "nerf": _rendering_job({"name": "nerf", "width": 24, "depth": 6, "samples": 8, "fine_samples": 8}, 0.005),
    "body": _rendering_job({"name": "neural_body", "skip_empty": True, **_BODY}, 0.01),
    "monocular": _rendering_job({"name": "neural_body", "skip_empty": True, **_BODY}, 0.01),
    "splats": lambda root: {
        "task": "rendering",
        "data": {"root": root},
        "model": {"name": "splats", "budget": 400, "sh_degree": 1},
        "train": {"steps": 8, "batch_size": 4, "micro_batch_size": 1, "validate_every": 1000},
    },
    **more_counting.JOBS,
    **more_segmentation.JOBS,
    **more_custom.JOBS,
}
TASKS = ("counting", "rendering", "segmentation")


def _write_stacks(root):
    """Stacks of four slices, in five bands of float32 with gaps. Only the last band shows the squares."""
    random = np.random.RandomState(0)
    for number in range(7):
        masks = np.zeros((4, 48, 48), np.uint8)
        for mask, (top, left) in zip(masks, random.randint(24, size=(4, 2)), strict=True):
            mask[top : top + 24, left : left + 24] = 1
        images = random.normal(-20, 0.01, (4, 5, 48, 48)).astype(np.float32)
        images[:, 4] += 0.1 * masks
        images[:, 0, :2] = np.nan
        save_tiff(root / f"images/{number}.tif", images, planarconfig="separate")
        save_tiff(root / f"masks/{number}.tif", masks)


def write_tiny_data(name, root):
    if own := (more_counting.DATA | more_segmentation.DATA | more_custom.DATA).get(name):
        own(root)
    elif name == "segmentation":
        segmentation_demo.write_data(root, train_count=24, val_count=3)
    elif name == "bands":
        _write_stacks(root)
    elif name == "counting":
        counting_demo.write_data(root, train_count=24, val_count=5)
    elif name == "custom":
        for number in range(32):
            pixels = np.random.RandomState(number).randint(0, 100, (32, 32, 3), np.uint8)
            pixels[number % 16 : number % 16 + 16, :, number % 2] += 150
            save_image(
                root / ("train" if number < 24 else "val") / ("red", "green")[number % 2] / f"{number}.png", pixels
            )
    elif name == "body":
        write_person(root)
    elif name == "monocular":
        write_snapshot(root)
    else:
        assert name in ("rendering", "nerf", "splats"), f"write_tiny_data has no data for {name}"
        rendering_demo.write_data(root, train_count=16, val_count=2, side=32)


def weights(run, which="last"):
    return load_file(Path(run) / "weights" / f"{which}.safetensors")


def assert_same_weights(run, other, tolerance=0.0):
    torch.testing.assert_close(weights(run), weights(other), rtol=tolerance, atol=tolerance)


def status(run):
    return json.loads((Path(run) / "run.json").read_text())


def history(run, split, name):
    rows = pq.read_table(Path(run) / "metrics").to_pylist()
    return [(row["step"], row["value"]) for row in rows if (row["split"], row["name"]) == (split, name)]


def checkpoints(run):
    return sorted(Path(run).glob("checkpoints/*/step-*"), key=lambda path: path.name)


@contextmanager
def before_step(step, action):
    """Calls `action` when an in-process run is about to take this step, counted from 1."""
    take = Stepper.take

    def watched(self, *arguments):
        if self._state.progress.step + 1 == step:
            action()
        return take(self, *arguments)

    with patch.object(Stepper, "take", watched):
        yield


def train_until(step, job, *overrides):
    """Trains in-process, and presses Ctrl-C so that `step` is the last one."""
    decide = _Loop.decide

    def interrupted(self):
        if self.progress.step + 1 == step:
            os.kill(os.getpid(), signal.SIGINT)
        return decide(self)

    with patch.object(_Loop, "decide", interrupted), pytest.raises(raytrain_jobs.RunStopped):
        raytrain_jobs.train(job, *overrides)


def clean_environment(**extra):
    """A user's shell: none of the settings of the tests' own Ray."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "NCCL_"))}
    return kept | {"PYTHONPATH": str(REPOSITORY)} | extra


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels))).save(path, **options)


def save_tiff(path, values, nodata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata))]
    tifffile.imwrite(path, values, **{"photometric": "minisblack", "extratags": tags} | options)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def resolved(task, root, model=None, **data):
    return resolve_job(build_task({"task": task, "data": {"root": str(root), **data}, "model": model or {}}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def mutations(content, count, seed=0):
    """Damaged copies of a file: cut short, with bytes changed, or with a piece repeated."""
    draw = random.Random(seed)
    for _ in range(count):
        place, other = sorted(draw.randrange(len(content)) for _ in range(2))
        noise = bytes(draw.choice([draw.randrange(256), *b'0-,"[{ \n']) for _ in range(draw.randint(1, 4)))
        yield draw.choice(
            [
                content[:place],
                content[:place] + noise + content[place + len(noise) :],
                content[:other] + content[place:],
            ]
        )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
