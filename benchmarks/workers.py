"""Two one-thread workers against one, and exact mode. The workers are plain processes, which start at once."""

import multiprocessing
import threading
from collections.abc import Iterator

import torch

from benchmarks.jobs import counting_job, rendering_job, samples_per_second, segmentation_job
from benchmarks.loops import RATE, process_group
from benchmarks.measure import Result, Setting, interleave, ratio
from raytrain_jobs.engine.loop import train
from raytrain_jobs.engine.opening import open_run, resolve_job
from raytrain_jobs.runtime.in_process import InProcessWorker
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.tasks import build_task


def _rank_main(setting: Setting, values: dict, rank: int, size: int) -> None:
    if setting.device.type == "cuda":
        torch.cuda.set_device(rank)
    task = build_task(values)
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    with process_group(setting, f"{task.job.name}.store", rank, size):
        worker = InProcessWorker(task.job.run, run, lambda event: None, threading.Event())
        worker.rank, worker.world_size = rank, size
        train(task, worker, run)


def _rate(setting: Setting, job: dict, size: int) -> float:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    resolve_job(task := build_task(job))
    open_run(task, RunFolder.at(task.job.run.storage).child(task.job.name))
    ranks = [
        context.Process(target=_rank_main, args=(setting, task.job.model_dump(), rank, size)) for rank in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return samples_per_second(job)


def measure(setting: Setting) -> Iterator[Result]:
    if setting.device.type == "cuda" and torch.cuda.device_count() < 2:
        yield Result("two workers against one", None, 1.7, None, detail="this machine has one GPU")
        return
    for name, make, halves, bound in [
        ("segmentation", segmentation_job, {"micro_batch_size": 4}, {"least": 1.7}),
        ("counting", counting_job, {"micro_batch_size": 4}, {"least": 1.7}),
        ("rendering", rendering_job, {"micro_batch_size": 1024, "steps": 30}, {}),
    ]:
        turns = {"one": (1, False), "two": (2, False)} | ({"exact": (2, True)} if name == "segmentation" else {})
        contenders = {
            label: lambda size=size, exact=exact, make=make, halves=halves: _rate(
                setting, make(setting, halves | {"exact": exact}, cpus=1), size
            )
            for label, (size, exact) in turns.items()
        }
        rates = interleave(contenders, setting.repeats)
        yield ratio(f"{name}, two workers against one", rates["two"], rates["one"], RATE, **bound)
        if "exact" in rates:
            yield ratio("train.exact against the default, two workers", rates["exact"], rates["two"], RATE, least=0.85)
