"""Samples a second in one process, with data loading. It needs no Ray."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch.distributed as dist

from benchmarks import baselines
from benchmarks.jobs import counting_job, ours, segmentation_job
from benchmarks.measure import Result, Setting, interleave, ratio
from raytrain_jobs.engine.hardware import native_precision
from raytrain_jobs.storage.folder import unique_stamp

RATE = "samples/s"


@contextmanager
def process_group(setting: Setting, store: str, rank: int = 0, size: int = 1) -> Iterator[None]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    backend = "nccl" if setting.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{setting.folder / store}", rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def measure(setting: Setting) -> Iterator[Result]:
    def plain(loop, job: dict) -> float:
        with process_group(setting, unique_stamp()):
            return loop(job, setting.device)

    contenders = {
        "ours": lambda: ours(counting_job(setting)),
        "plain": lambda: plain(baselines.plain_counting, counting_job(setting)),
    }
    rates = interleave(contenders, setting.repeats)
    yield ratio("counting against the plain loop", rates["ours"], rates["plain"], RATE, least=1.3)

    contenders = {
        "plain": lambda: plain(baselines.plain_segmentation, segmentation_job(setting)),
        "lightning": lambda: baselines.with_lightning(segmentation_job(setting), setting.device),
        "ours": lambda: ours(segmentation_job(setting)),
        "accelerate": lambda: baselines.with_accelerate(segmentation_job(setting), setting.device),
        "auto": lambda: ours(segmentation_job(setting, {"precision": "auto"})),
    }
    lacking = {name: f"{name} is not installed" for name in ("lightning", "accelerate") if not find_spec(name)}
    lacking |= {"auto": "this CPU has no bf16"} if native_precision(setting.device) == "fp32" else {}
    rates = interleave({name: run for name, run in contenders.items() if name not in lacking}, setting.repeats)
    for title, above, below, least in [
        ("segmentation in float32 against the plain loop", "ours", "plain", 1.1),
        ("segmentation with precision auto against the plain loop", "auto", "plain", 1.7),
        ("segmentation against Lightning", "ours", "lightning", 1.0),
        ("segmentation against Accelerate", "ours", "accelerate", 1.0),
    ]:
        why = lacking.get(above) or lacking.get(below)
        yield (
            Result(title, None, least, None, detail=why)
            if why
            else ratio(title, rates[above], rates[below], RATE, least=least)
        )
