"""Times a task beside a tuned plain loop, with the device's utilisation."""

import gc
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from statistics import fmean

import torch
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.gpu.workloads import Bench, opened, resolved, run_loop
from raytrain_jobs.config.job import local_cores
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.kernels import training_kernels
from raytrain_jobs.engine.loading import loader_processes
from raytrain_jobs.engine.optimizers import build_optimizer
from raytrain_jobs.engine.task import Batch, TaskParts
from raytrain_jobs.engine.transfers import to_device
from raytrain_jobs.engine.worker import AUTOCAST_TYPES, Worker, native_precision
from raytrain_jobs.tasks.rendering.pixels import load_picture

_ENDLESS = 10**6
_LEAST_UTILISATION = 90
_IMAGE_TASKS = ("segmentation", "counting")


class _Enough(Exception):
    """Ends a loop that has been timed."""


class Meter(Callback):
    """After a warm-up, it counts a loop's steps for some seconds, and waits for the device only at both ends."""

    def __init__(self, warm_up_steps: int, seconds: float) -> None:
        self._warm_up_steps, self._seconds = warm_up_steps, seconds
        self._sampler: subprocess.Popen | None = None
        self.utilisation: float | None = None
        """nvidia-smi's, in per cent: the share of the time in which a kernel ran."""

    def before_step(self, step: int, worker: Worker | None = None) -> None:
        if step == self._warm_up_steps:
            self._start_sampling()
            torch.cuda.synchronize()
            self._started = time.perf_counter()
        elif step > self._warm_up_steps and time.perf_counter() - self._started >= self._seconds:
            torch.cuda.synchronize()
            self.steps_per_second = (step - self._warm_up_steps) / (time.perf_counter() - self._started)
            self.close()
            raise _Enough

    def _start_sampling(self) -> None:
        if shutil.which("nvidia-smi"):
            card = f"--id=GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
            query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
            self._sampler = subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True)

    def close(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.terminate()
            samples = [int(line) for line in sampler.communicate()[0].split() if line.isdigit()]
            # The driver averages over up to a second, so the first samples include the warm-up.
            self.utilisation = round(fmean(samples[len(samples) // 4 :]), 1) if samples else None


def beside_the_plain_loop(bench: Bench, name: str) -> dict:
    """A missed target is reported, and fails nothing: it depends on the card and on the cores beside it."""
    make_job = bench.small_job if bench.is_short else bench.full_job
    job = make_job(name, f"train.steps={_ENDLESS}", f"train.steps_per_epoch={_ENDLESS}", "run.log_every=20")
    loops = {
        "ours": lambda meter: run_loop(opened(job), [meter]),
        "plain": lambda meter: plain_loop(resolved(job), bench.device, meter),
    }
    figures = {}
    for contender, loop in loops.items():
        with closing(Meter(1, 0.0) if bench.is_short else Meter(20, 4.0)) as meter, suppress(_Enough):
            loop(meter)
        rate = meter.steps_per_second * job["train"]["batch_size"]
        figures[contender] = {"samples_per_second": round(rate, 2), "utilisation": meter.utilisation}
        gc.collect()
        torch.cuda.empty_cache()
    ratio, busy = figures["ours"]["samples_per_second"] / rate, figures["ours"]["utilisation"]
    missed = ["as fast as the plain loop"] if ratio < 1 else []
    if name in _IMAGE_TASKS and (busy is None or busy < _LEAST_UTILISATION):
        missed.append(f"{_LEAST_UTILISATION}% utilisation" + " (not measured)" * (busy is None))
    return figures | {"ratio": round(ratio, 3), "missed": missed}


def plain_loop(task: TaskParts, device: torch.device, meter: Meter) -> None:
    """The task's own model, loss, optimiser, precision and kernels. It never waits, logs, scores or saves."""
    train, model = task.job.train, task.training.build_model(first_start=True).to(device).train()
    precision = native_precision(device) if train.precision == "auto" else train.precision
    optimizer = build_optimizer(task.job, task.training.parameter_groups(model))
    scaler, dtype = torch.amp.GradScaler(enabled=precision == "fp16"), AUTOCAST_TYPES[precision]
    is_scene = getattr(task.job.model, "name", None) in ("grid", "nerf")
    batches = _rays_from_the_device(task, device) if is_scene else _from_a_loader(task, device)
    with training_kernels(device, exact=False), closing(batches):
        for step in range(_ENDLESS):
            meter.before_step(step)
            task.training.adapt(model, step)
            for _ in range(task.job.micro_batches):
                with torch.autocast(device.type, dtype, enabled=dtype is not None):
                    loss = task.training.step(model, next(batches)).loss
                scaler.scale(loss / task.job.micro_batches).backward()
            if train.clip_value:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_value_(model.parameters(), train.clip_value)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


class _Samples(torch.utils.data.Dataset):
    def __init__(self, task: TaskParts) -> None:
        self._samples = task.data.training_samples()

    def __len__(self) -> int:
        return len(self._samples.names)

    def __getitem__(self, index: int) -> Batch:
        return self._samples.load(index)


def _from_a_loader(task: TaskParts, device: torch.device) -> Iterator[Batch]:
    """With the package's shared image cache, as many processes as it takes, and pinned memory."""
    samples, size = _Samples(task), task.data.samples_per_micro_batch
    processes = loader_processes(task.job, device, local_cores())
    sampler = RandomSampler(samples, num_samples=size * task.job.micro_batches * _ENDLESS)
    options = {"num_workers": processes, "multiprocessing_context": "fork" if processes else None, "pin_memory": True}
    for batch in DataLoader(samples, size, sampler=sampler, collate_fn=task.data.collate, **options):
        yield to_device(batch, device)


def _rays_from_the_device(task: TaskParts, device: torch.device) -> Iterator[Batch]:
    pictures = [load_picture(view, task.job.data) for view in task.data.records("train")]
    rows = [torch.cat([*picture.camera.all_rays(), picture.colours / 255], dim=1) for picture in pictures]
    table = torch.cat(rows).to(device)
    while True:
        drawn = table[torch.randint(len(table), (task.job.micro_batch_size,), device=device)]
        yield dict(zip(("origins", "directions", "colours"), drawn.split(3, dim=1), strict=True), meta={"pose": None})
