"""The cases that need Ray, through the public functions alone."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

import raytrain_jobs
from benchmarks.gpu.checks import require, require_same_bits
from benchmarks.gpu.workloads import Bench
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import read_status


def _two_workers() -> tuple[str, ...]:
    return ("run.workers=2", *["run.gpu_share=0.5"] * (torch.cuda.device_count() == 1))


def trains_and_predicts(bench: Bench) -> dict:
    """Two workers, on one GPU if there is only one, give the bits of this process, and a worker gives its masks."""
    torch.cuda.empty_cache()
    here = raytrain_jobs.train(job := bench.small_job("segmentation", "train.exact=true")).run
    on_ray = raytrain_jobs.train(bench.small_job("segmentation", "train.exact=true", *_two_workers())).run
    processor = read_status(RunFolder.at(on_ray)).environment["processor"]
    require(processor == torch.cuda.get_device_name(), f"the workers trained on {processor}")

    def masks(workers: int) -> np.ndarray:
        images, out = Path(job["data"]["root"], "images/val"), bench.folder / f"predicted-{workers}"
        files = raytrain_jobs.predict(on_ray, images, "run.gpu=true", out=out, workers=workers).files
        return np.array([np.array(Image.open(file)) for file in sorted(files)])

    agreement = float((masks(workers=1) == masks(workers=0)).mean())
    require(agreement > 0.999, f"a worker's masks agree with this process's in {agreement:.2%} of the pixels")
    return require_same_bits(on_ray, here) | {"mask_agreement": agreement}


def passes_the_drill(bench: Bench) -> dict:
    result = raytrain_jobs.drill(bench.small_job("segmentation", *_two_workers()))
    require(result.identical, f"after the kills, these tensors differ: {result.differing[:3]}")
    return {"recovery_seconds": result.recovery_seconds}
