"""Two Ray workers against a bare TorchTrainer: the first step, the rate, and the step after a kill."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.jobs import EPOCH_STEPS, segmentation_job, step_times
from benchmarks.measure import RATE, Result, Setting, interleave, ratio, summary

# Ray's defaults, but for the settings that keep it on loopback.
_BARE = """
import json, ray, sys, torch
from raytrain_jobs.runtime.ray_cluster import environment, private_settings
from raytrain_jobs.runtime.ray_backend import torch_config
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from benchmarks.baselines import bare_ddp

job = json.load(open(sys.argv[1]))
with private_settings() as daemons, environment(daemons), ray.init('local', num_cpus=2), torch_config(600) as backend:
    scaling = ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available(), resources_per_worker={"CPU": 1})
    run = RunConfig(storage_path=job["run"]["storage"], failure_config=FailureConfig(max_failures=1))
    TorchTrainer(bare_ddp, train_loop_config=job, scaling_config=scaling, run_config=run, torch_config=backend).fit()
"""
LIGHTNING = """
import json, sys
from benchmarks.baselines import with_lightning
from benchmarks.turns import Seat
from raytrain_jobs.engine.worker import local_device

with_lightning(json.load(open(sys.argv[1])), Seat(local_device("auto"), 0, 1))
"""


def _run(setting: Setting, arguments: list[str], is_killed: bool = True) -> tuple[float, float, float]:
    """Each contender is a new process, timed from its start to the end of its first step."""
    last = EPOCH_STEPS * (21 if setting.device.type == "cuda" else 8)
    # Ours saves after the timed steps and is then killed; the bare loop starts again from nothing.
    job = segmentation_job(
        setting, {"micro_batch_size": 4, "steps": last + 3}, workers=2, cpus=1, checkpoint_every=last + 1
    )
    kill_at = last + 1 if is_killed else None
    (file := setting.folder / f"{job['name']}.json").write_text(json.dumps(job))
    if kill_at:
        Path(setting.folder, f"{job['name']}.kill-{kill_at}").touch()
    started = time.time()
    subprocess.run([sys.executable, *arguments, file], check=True, stdout=sys.stderr)
    times = step_times(job)
    rate = job["train"]["batch_size"] * (last - EPOCH_STEPS) / (times[last] - times[EPOCH_STEPS])
    recovery = times[kill_at + 2] - times[kill_at] if kill_at else 0
    return times[1] - started, rate, recovery


def measure(setting: Setting) -> Iterator[Result]:
    if not find_spec("ray") or torch.cuda.device_count() == 1:
        yield Result("against a bare TorchTrainer", None, 1.0, None, detail="it needs Ray, and no GPU or two")
        return
    contenders = {
        "ours": lambda: _run(setting, ["-m", "raytrain_jobs", "train"]),
        "bare": lambda: _run(setting, ["-c", _BARE]),
    }
    ours, bare = (list(zip(*rounds, strict=True)) for rounds in interleave(contenders, setting.repeats).values())
    yield ratio("segmentation on two workers against a bare DDP loop", ours[1], bare[1], RATE, least=1.0)
    yield ratio("start to first step against a bare TorchTrainer", ours[0], bare[0], "s", most=1.15)
    yield ratio("kill to next step against a bare TorchTrainer", ours[2], bare[2], "s", most=0.5)
    if find_spec("lightning"):
        yield summary(
            "Lightning's seconds to the first step, one process", [_run(setting, ["-c", LIGHTNING], False)[0]]
        )
