"""The jobs that all contenders train, and this package's own turn at them."""

import os
import pkgutil
import signal
import uuid
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch.distributed as dist
from PIL import Image

import raytrain_jobs
from benchmarks.measure import Setting, now
from raytrain_jobs.engine.task import Samples
from raytrain_jobs.tasks import TaskDefinition, find_task
from raytrain_jobs.tasks.rendering import demo as rendering_demo

BATCH, IMAGES = 8, 24
EPOCH_STEPS = IMAGES // BATCH
FPN = {"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 64, "decoder_dropout": 0.0}


def before_step(job, step: int) -> None:
    """Every contender calls it. It notes the time, and a file named kill-N beside the notes ends rank 0 there, once."""
    notes = Path(job.run.storage, f"{job.name}.times")
    if dist.is_initialized() and dist.get_rank():
        return
    with notes.open("a") as file:
        file.write(f"{now()}\n")
    if (order := notes.with_suffix(f".kill-{step}")).exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def step_times(job: dict) -> list[float]:
    return [float(line) for line in Path(job["run"]["storage"], f"{job['name']}.times").read_text().split()]


class _Timed:
    def adapt(self, model, step):
        before_step(self.job, step)
        super().adapt(model, step)


class _ScoredOnce:
    def scoring_samples(self, split):
        samples = super().scoring_samples(split)
        return Samples(samples.names[:1], samples.load)  # the closing validation is not timed


def _timed(name: str) -> TaskDefinition:
    """The built-in task, with the two mixins above."""
    task = find_task({"task": name})
    for part, mixin in (("data", _ScoredOnce), ("training", _Timed)):
        own = pkgutil.resolve_name(f"raytrain_jobs.tasks.{name}.{part}:{name.title()}{part.title()}")
        globals()[f"{name}_{part}"] = type(part, (mixin, own), {})
    return replace(task, data=f"{__name__}:{name}_data", training=f"{__name__}:{name}_training")


Segmentation, Counting, Rendering = map(_timed, ("segmentation", "counting", "rendering"))


def _job(setting: Setting, task: str, sections: dict, train: dict, run: dict) -> dict:
    steps = {"validate_every": 10**6, "precision": "fp32"}
    placement = {"workers": 0, "storage": str(setting.folder), "previews": 0}
    common = {"name": uuid.uuid4().hex, "task": f"benchmarks.jobs:{task}", "schedule": {"name": "constant"}}
    return (
        common
        | sections
        | {"train": steps | {"batch_size": BATCH, "micro_batch_size": BATCH} | train, "run": placement | run}
    )


def segmentation_job(setting: Setting, train: dict | None = None, **run) -> dict:
    """jobs/segmentation/camvid-cpu.yaml, with the plain cross-entropy that every contender has."""
    augment = {"crop": 224, "method": "scale_crop", "scale": [0.75, 1.5], "color_jitter": 0.2}
    sections = {
        "data": {"root": str(_street_scenes(setting)), "augment": augment},
        "model": {"architecture": "fpn", "backbone": "resnet18", "pretrained": False, "options": FPN},
        "optimizer": {"name": "adamw", "lr": 0.001},
    }
    return _job(setting, "Segmentation", sections, train or {}, run)


def counting_job(setting: Setting, train: dict | None = None, **run) -> dict:
    """About 1,500 heads a crop, as in the densest images of ShanghaiTech A and UCF-QNRF."""
    sections = {
        "data": {"root": str(_crowds(setting)), "augment": {"crop": 256, "scale": [1.0, 1.0]}},
        "model": {"backbone": "resnet18", "pretrained": False, "stages": 4, "decoder": [64]},
    }
    return _job(setting, "Counting", sections, train or {}, run)


def rendering_job(setting: Setting, train: dict | None = None, **run) -> dict:
    root = setting.lego or _balls(setting)
    sections = {"data": {"root": str(root), "scale": 100 / Image.open(next(root.glob("train/*.png"))).width}}
    return _job(setting, "Rendering", sections, {"batch_size": 2048, "micro_batch_size": 2048} | (train or {}), run)


def ours(job: dict, seat) -> None:
    raytrain_jobs.train(job)


@cache
def _street_scenes(setting: Setting) -> Path:
    random, root = np.random.RandomState(0), setting.folder / "streets"
    for split, count in (("train", IMAGES), ("val", 1)):
        for folder in (split, f"{split}annot"):
            (root / folder).mkdir(parents=True)
        reals = sorted(setting.camvid.glob(f"{split}/*"))[:count] if setting.camvid else [None] * count
        for number, real in enumerate(reals):
            image, mask = (root / folder / f"{number}.png" for folder in (split, f"{split}annot"))
            if real:
                image.symlink_to(real.absolute())
                mask.symlink_to((setting.camvid / f"{split}annot" / real.name).absolute())
                continue
            labels = random.randint(12, size=(9, 12), dtype=np.uint8).repeat(40, 0).repeat(40, 1)
            Image.fromarray(labels).save(mask)
            Image.fromarray(20 * labels[..., None] + random.randint(16, size=(360, 480, 3), dtype=np.uint8)).save(image)
    return root


@cache
def _crowds(setting: Setting) -> Path:
    random, rows, root = np.random.RandomState(0), ["image,x,y,split"], setting.folder / "crowds"
    root.mkdir()
    for number in range(IMAGES + 1):
        Image.fromarray(random.randint(256, size=(128, 128, 3), dtype=np.uint8)).resize((512, 512)).save(
            root / f"{number}.jpg"
        )
        rows += [
            f"{number}.jpg,{x:.1f},{y:.1f},{'train' if number else 'val'}" for x, y in random.uniform(0, 511, (6000, 2))
        ]
    (root / "points.csv").write_text("\n".join(rows))
    return root


@cache
def _balls(setting: Setting) -> Path:
    rendering_demo.write_data(setting.folder / "balls", train_count=48, side=100)
    return setting.folder / "balls"
