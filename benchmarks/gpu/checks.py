"""The cases that pass or fail. Each returns the figures that it compared."""

import gc
import math
import multiprocessing
import os
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist

import raytrain_jobs
from benchmarks.gpu.workloads import Bench, opened, resolved, run_folder, run_loop
from raytrain_jobs.engine.capacity import measure_capacity
from raytrain_jobs.engine.worker import native_precision
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.history import read_history
from raytrain_jobs.storage.weights import read_weights
from raytrain_jobs.tasks import build_task

_LEARNING_STEPS = 120
_RANKS_TIMEOUT = timedelta(seconds=120)


class Unsupported(Exception):
    """The case cannot run on this GPU."""


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


def require_close(name: str, found: float, expected: float, tolerance: float) -> dict:
    is_close = math.isclose(found, expected, rel_tol=tolerance)
    require(is_close, f"{name} is {found:.6g}, and should be within {tolerance:.1%} of {expected:.6g}")
    return {name: [found, expected]}


def curve(run: Path | str, name: str) -> dict[int, float]:
    """By step, without the steps that were skipped."""
    rows = read_history(RunFolder.at(run))
    return {row["step"]: row["value"] for row in rows if (row["split"], row["name"]) == ("train", name)}


def require_same_bits(run: Path | str, other: Path | str) -> dict:
    both = [read_weights(RunFolder.at(one), "last") for one in (run, other)]
    found, expected = (one.tensors for one in both)
    differing = [name for name in expected if not torch.equal(found[name], expected[name])]
    require(not differing, f"{len(differing)} of {len(expected)} tensors differ, such as {differing[:3]}")
    scores = require_close("val_loss", *(one.scores.metrics["loss"] for one in both), tolerance=0)
    return {"identical_tensors": len(expected)} | scores


def require_same_losses(run: Path | str, other: Path | str) -> dict:
    found, expected = (fmean(curve(one, "loss").values()) for one in (run, other))
    return require_close("mean_loss", found, expected, 0.02)


def _steady(bench: Bench) -> tuple[str, ...]:
    """Plain SGD, so that two runs stay close. Adam turns the rounding of a gradient near zero into a whole step."""
    return "optimizer={name: sgd, lr: 0.002}", "train.precision=fp32", f"train.steps={2 if bench.is_short else 8}"


def trains_as_on_the_cpu(bench: Bench, name: str, precision: str) -> dict:
    """Its first update and its scores are the CPU's, and it learns. Pairs are [GPU, CPU]."""
    if precision == "bf16" and native_precision(bench.device) != "bf16":
        raise Unsupported("this GPU has no bf16")
    steps = 2 if bench.is_short else _LEARNING_STEPS
    result = raytrain_jobs.train(bench.small_job(name, f"train.precision={precision}", f"train.steps={steps}"))
    losses = curve(result.run, "loss")
    require(len(losses) > steps / 2, f"{result.skipped_steps} of {steps} steps were skipped")

    # fp16 skips steps until its scale has settled. The CPU comes to the same step with the same first weights.
    first, still = min(losses), ("optimizer.lr=1e-12", "run.gpu=false", "run.loader_processes=0")
    reference = raytrain_jobs.train(bench.small_job(name, "train.precision=fp32", f"train.steps={first}", *still)).run
    figures = {"skipped_steps": result.skipped_steps}
    # A GPU draws other random depths along the rays, and half precision rounds the gradient more than the loss.
    for value, tolerance in (("loss", 0.1), ("gradient_norm", 0.4)):
        found, expected = (curve(run, value)[first] for run in (result.run, reference))
        figures |= require_close(f"first_{value}", found, expected, tolerance)

    on_cpu = raytrain_jobs.eval(result.run, "run.gpu=false", "run.cpus=1", weights="last").metrics
    headline = build_task(bench.small_job(name)).training.headline.name
    for metric, tolerance in (("loss", 0.002), (headline, 0.005)):
        figures |= require_close(f"val_{metric}", result.metrics[metric], on_cpu[metric], tolerance)
    if not bench.is_short:
        values = list(losses.values())
        start, end = fmean(values[:10]), fmean(values[-30:])
        require(end < 0.9 * start, f"the loss went from {start:.4g} to {end:.4g}")
        figures["loss_from_to"] = [start, end]
    return figures


def resumes_to_the_same_bits(bench: Bench, name: str) -> dict:
    """In exact mode, with a moving average, and with loader processes on only one side of the break."""
    steps = 1 if bench.is_short else 20
    exact = ("train.exact=true", "train.ema=0.9", f"train.steps={2 * steps}")
    unbroken, job = raytrain_jobs.train(bench.small_job(name, *exact)), bench.small_job(name, *exact)
    raytrain_jobs.train(job, f"train.steps={steps}", "run.loader_processes=0")
    return require_same_bits(raytrain_jobs.train(job).run, unbroken.run)


def splats_are_drawn_as_on_the_cpu(bench: Bench, rasterizer: str) -> dict:
    """The first loss and gradient, and the score after densification, against the reference rasteriser on the CPU."""
    if rasterizer == "gsplat" and find_spec("gsplat") is None:
        raise Unsupported("gsplat is not installed")
    steps, on_cpu = 6 if bench.is_short else _LEARNING_STEPS, ("model.rasterizer=torch", "run.gpu=false")
    result = raytrain_jobs.train(bench.small_job("splats", f"model.rasterizer={rasterizer}", f"train.steps={steps}"))
    reference, figures = raytrain_jobs.train(bench.small_job("splats", *on_cpu, "train.steps=1")).run, {}
    for value in ("loss", "gradient_norm"):
        figures |= require_close(f"first_{value}", *(curve(run, value)[1] for run in (result.run, reference)), 0.01)
    gain = result.metrics["psnr"] - result.metrics["blank_psnr"]
    require(gain > (1 if bench.is_short else 12), f"the PSNR is only {gain:.1f} dB above a blank image's")
    scored = raytrain_jobs.eval(result.run, *on_cpu, weights="last")
    return figures | require_close("val_psnr", result.metrics["psnr"], scored.metrics["psnr"], 0.005)


def runs_out_of_memory(bench: Bench) -> dict:
    """With too little of the device, the error names the key, and the size that `doctor` would advise trains."""
    sizes = ("train.batch_size=16", "train.micro_batch_size=16", "train.steps=2", "run.loader_processes=0")
    make_job, crop = (bench.small_job, 96) if bench.is_short else (bench.full_job, 224)
    job = make_job("segmentation", *sizes, "train.precision=fp32", f"data.augment.crop={crop}")
    task = resolved(job)
    needed = measure_capacity(task, bench.device).peak_memory_bytes
    require(needed is not None, "the job does not fit the whole device")
    try:
        _limit_memory(0.7 * needed)
        try:
            raytrain_jobs.train(job)
            said = "nothing"
        except raytrain_jobs.RunError as error:
            said = str(error)
        require("lower train.micro_batch_size (now 16)" in said, f"with too little memory, it said {said}")
        _limit_memory(0.7 * needed)
        size = measure_capacity(task, bench.device).largest_micro_batch_size
        require(size is not None and size < 16, f"the largest micro-batch that fits is given as {size}")
        raytrain_jobs.train(job, f"train.micro_batch_size={size}")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return {"peak_memory_bytes": needed, "error": said, "micro_batch_size_that_fits": size}


def _limit_memory(most_bytes: float) -> None:
    gc.collect()
    torch.cuda.empty_cache()  # the limit applies only to memory that torch does not hold yet
    torch.cuda.set_per_process_memory_fraction(most_bytes / torch.cuda.mem_get_info()[1])


def compiles(bench: Bench) -> dict:
    jobs = (bench.small_job("segmentation", *_steady(bench), f"train.compile={choice}") for choice in (True, False))
    return require_same_losses(*(raytrain_jobs.train(job).run for job in jobs))


def two_ranks_match_one(bench: Bench, exact: bool) -> dict:
    """NCCL needs a GPU for each rank. With one GPU they share it, over Gloo."""
    overrides = (*_steady(bench), f"train.exact={exact}")
    alone = raytrain_jobs.train(bench.small_job("segmentation", *overrides)).run
    task = opened(bench.small_job("segmentation", *overrides))
    backend = "nccl" if torch.cuda.device_count() > 1 else "gloo"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "raytrain_jobs.tasks.segmentation.training", "torch._dynamo"])
    ranks = [context.Process(target=_rank_main, args=(bench, task.job.model_dump(), backend, rank)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(_RANKS_TIMEOUT.total_seconds())
        process.kill()
    codes = [process.exitcode for process in ranks]
    require(codes == [0, 0], f"the ranks ended with {codes}, after the errors above")
    compare = require_same_bits if exact else require_same_losses
    return {"backend": backend} | compare(run_folder(task).location, alone)


def _rank_main(bench: Bench, job: dict, backend: str, rank: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, f"file://{bench.folder}/{job['name']}.store", _RANKS_TIMEOUT, 2, rank)
    with bench.in_each_rank():
        torch.cuda.set_device(rank % torch.cuda.device_count())
        run_loop(build_task(job), rank=rank, ranks=2)
    dist.destroy_process_group()
