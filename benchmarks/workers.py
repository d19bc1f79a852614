"""Two one-thread workers against one, and exact mode. The workers are plain processes, so it needs no Ray."""

import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from benchmarks.jobs import counting_job, ours, rendering_job, segmentation_job
from benchmarks.measure import RATE, Result, Setting, ratio
from benchmarks.turns import Contender, Seat, race
from raytrain_jobs.engine.loop import train
from raytrain_jobs.engine.run_setup import open_run, resolve_job
from raytrain_jobs.runtime.in_process import InProcessWorker
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.tasks import build_task


def _together(job: dict, seat: Seat) -> None:
    task = resolve_job(build_task(job))
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    with seat.process_group(job):
        if seat.rank == 0:
            open_run(task, run)
        dist.barrier()
        worker = InProcessWorker(task.job.run, run, lambda event: None, threading.Event())
        worker.rank, worker.world_size = seat.rank, seat.size
        train(task, worker, run)


def _apart(job: dict, seat: Seat) -> None:
    """Each trains its share of the batch and exchanges nothing: the most that this machine's cores allow."""
    share = {"batch_size": job["train"]["batch_size"] // seat.size}
    ours(job | {"name": f"{job['name']}-{seat.rank}", "train": job["train"] | share}, seat)


def measure(setting: Setting) -> Iterator[Result]:
    if setting.device.type == "cuda" and torch.cuda.device_count() < 2:
        yield Result("two workers against one", None, 1.7, None, detail="this machine has one GPU")
        return
    for name, make, half, turn_steps, bound in [
        ("segmentation", segmentation_job, 4, 0, {"least": 1.7}),
        ("counting", counting_job, 4, 0, {"least": 1.7}),
        ("rendering", rendering_job, 2048, 30, {}),
    ]:
        halves = {"micro_batch_size": half, "batch_size": 2 * half}
        contenders = {
            "apart": Contender(_apart, make(setting, halves, cpus=1), 2),
            "one": Contender(_together, make(setting, halves, cpus=1)),
            "two": Contender(_together, make(setting, halves, cpus=1), 2),
            "exact": Contender(_together, make(setting, halves | {"exact": True}, cpus=1), 2),
        }
        rates = race(setting, contenders, turn_steps)
        yield ratio(f"{name}, two workers against one", rates["two"], rates["one"], RATE, **bound)
        yield ratio(f"{name}, two processes that exchange nothing against one", rates["apart"], rates["one"], RATE)
        yield ratio(f"{name}, train.exact against the default", rates["exact"], rates["two"], RATE, least=0.85)
