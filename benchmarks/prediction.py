"""`predict` on many small images beside release 0.1.1, and its memory on one very large image."""

import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from benchmarks.measure import COMMAND, REPOSITORY, Result, Setting, interleave, peak_mib, ratio, release, summary
from raytrain_jobs.tasks.segmentation import demo

_IMAGES, _CLASSES, _LARGE_SIDE = 1000, 19, 10_000


def measure(setting: Setting) -> Iterator[Result]:
    old, data = release("c9aefbf", setting.folder), setting.folder / "shapes"
    demo.write_data(data, train_count=_IMAGES, val_count=4)
    run, images = _train(old, data), data / "images/train"

    def seconds(name: str, code: Path, *options: str) -> float:
        shutil.rmtree(out := setting.folder / name, ignore_errors=True)
        started = time.perf_counter()
        subprocess.run([*COMMAND, "predict", run, images, "--out", out, *options], cwd=code, check=True, stdout=2)
        return time.perf_counter() - started

    contenders = {"old": (old,), "new": (REPOSITORY,), "bare": (REPOSITORY, "--no-overlays")}
    times = interleave({name: partial(seconds, name, *given) for name, given in contenders.items()}, setting.repeats)
    yield ratio(f"predict on {_IMAGES} small images, 0.1.1's time to ours", times["old"], times["new"], "s", least=2)
    yield ratio("The same, ours without overlays", times["old"], times["bare"], "s")
    masks = [np.array([Image.open(file) for file in sorted((setting.folder / one).glob("*.png"))]) for one in times]
    yield summary("Pixels that differ from 0.1.1's masks", [int((masks[0] != masks[1]).sum())], most=0)

    tiles = [np.array(Image.open(file)) for file in sorted(images.iterdir())]
    count = -(-_LARGE_SIDE // len(tiles[0]))
    rows = [np.hstack([tiles[(row * count + n) % len(tiles)] for n in range(count)]) for row in range(count)]
    # A pixel's size, a tie point and a value for no data.
    tags = [(33550, 12, 3, (1, 1, 0)), (33922, 12, 6, (0, 0, 0, 5000, 9000, 0)), (42113, 2, 0, "0")]
    large = setting.folder / "large.tif"
    tifffile.imwrite(large, np.vstack(rows)[:_LARGE_SIDE, :_LARGE_SIDE], tile=(512, 512), extratags=tags)
    started = time.perf_counter()
    peak, _ = peak_mib([*COMMAND, "predict", str(run), str(large), "--out", str(setting.folder / "large")])
    name, took = f"GB to predict a GeoTIFF of 100 megapixels with {_CLASSES} classes", time.perf_counter() - started
    yield summary(name, [peak * 2**20 / 1e9], most=2.5, detail=f"It took {took:.0f} s.")


def _train(code: Path, data: Path) -> Path:
    """camvid-cpu's network, by the old release, so that both can read it."""
    widths = {"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 64}
    job = demo.job(str(data)) | {"task": "segmentation", "name": "run", "run": {"workers": 0, "storage": str(code)}}
    job["data"]["classes"] = [f"class {number}" for number in range(_CLASSES)]
    job["model"] = {"architecture": "fpn", "backbone": "resnet18", "pretrained": False, "options": widths}
    job["train"] = {"steps": 60, "batch_size": 4, "validate_every": 60}
    (code / "job.json").write_text(json.dumps(job))
    subprocess.run([*COMMAND, "train", "job.json"], cwd=code, check=True, stdout=2)
    return code / "run"
