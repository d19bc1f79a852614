"""What people run instead, with all that this package has and a competent user would give them.

That is its augmentation and image cache, a fused optimiser, channels-last and the same precision.
"""

from functools import wraps
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks import jobs
from benchmarks.turns import Seat
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task

_CLASSES = 11


class _Crops(Dataset):
    def __init__(self, task) -> None:
        self._samples = task.data.training_samples()

    def __len__(self) -> int:
        return len(self._samples.names)

    def __getitem__(self, index: int) -> dict:
        sample = self._samples.load(index)
        return sample | {"image": (sample["image"] / 255 - 0.45) / 0.225}


def prepare(job: dict, workers: int = 1):
    task = resolve_job(build_task(job))
    on_gpu = torch.cuda.is_available()
    if on_gpu:  # as this package does
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    processes = task.job.run.loader_processes
    if processes == "auto":
        processes = 8 if on_gpu else 0
    crops, size = _Crops(task), task.job.train.batch_size // workers
    sampler = RandomSampler(crops, num_samples=size * task.job.train.steps)
    options = {"num_workers": processes, "pin_memory": on_gpu, "multiprocessing_context": "fork" if processes else None}
    return task, DataLoader(crops, size, sampler=sampler, collate_fn=task.data.collate, **options)


def _is_bf16(task) -> bool:
    return task.job.train.precision == "bf16"


def _adamw(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(network.parameters(), fused=True)


def segmentation_network() -> nn.Module:
    network = smp.FPN("tu-resnet18", encoder_weights=None, classes=_CLASSES, **jobs.FPN)
    return network.to(memory_format=torch.channels_last)


def _images(batch: dict) -> torch.Tensor:
    return batch["image"].contiguous(memory_format=torch.channels_last)


def cross_entropy(network: nn.Module, batch: dict) -> torch.Tensor:
    return F.cross_entropy(network(_images(batch)), batch["mask"].long(), ignore_index=-1)


def _log_like_the_originals(values: list[torch.Tensor]) -> None:
    for value in values:
        dist.all_reduce(value := value.detach().clone())
        value.item()
    dist.barrier()


def _in_process_group(loop):
    @wraps(loop)
    def wrapped(job: dict, seat: Seat) -> None:
        with seat.process_group(job):
            loop(job, seat.device)

    return wrapped


@_in_process_group
def plain_segmentation(job: dict, device: torch.device) -> None:
    (task, loader), network, confusion = prepare(job), segmentation_network().to(device), 0
    optimizer = _adamw(network)
    jobs.before_step(task.job, 0)
    for step, batch in enumerate(loader, start=1):
        labels = batch["mask"].long().to(device)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=_is_bf16(task)):
            logits = network(_images(batch).to(device))
            loss = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none").sum() / (labels >= 0).sum()
        loss.backward()
        optimizer.step()
        truth, guess = labels.cpu().numpy().ravel(), logits.max(dim=1).indices.cpu().numpy().ravel()
        confusion += np.bincount(_CLASSES * truth[truth >= 0] + guess[truth >= 0], minlength=_CLASSES**2)
        _log_like_the_originals([loss])
        jobs.before_step(task.job, step)


def dense_transport(density: torch.Tensor, points: list[torch.Tensor], reduction: int = 8) -> torch.Tensor:
    """DM-Count's term, an image at a time, with a matrix of points by cells."""
    total = density.new_zeros(())
    for cells, heads in zip(density[:, 0], points, strict=True):
        with torch.no_grad():
            ys, xs = ((torch.arange(side, device=cells.device) + 0.5) * reduction for side in cells.shape)
            kernel = torch.exp(
                -((heads[:, 1, None] - ys).square()[:, :, None] + (heads[:, 0, None] - xs).square()[:, None]).flatten(1)
                / 10
            )
            count = cells.sum()
            shares, masses = cells.flatten() / (count + 1e-8), heads.new_full((len(heads),), 1 / len(heads))
            u, v = masses, torch.full_like(shares, 1 / len(shares))
            for iteration in range(1, 101):
                next_v = shares / (u @ kernel + 1e-16)
                next_u = masses / (kernel @ next_v + 1e-16)
                if not (next_u.isfinite().all() and next_v.isfinite().all()):
                    break
                u, v = next_u, next_v
                if iteration % 10 == 0 and (shares - v * (u @ kernel)).square().sum() <= 1e-9:
                    break
            potential = 10 * torch.log(v + 1e-16).view_as(cells)
            gradient = (count * potential - (cells * potential).sum()) / (count**2 + 1e-8)
        total = total + (cells * gradient).sum()
    return total


@_in_process_group
def plain_counting(job: dict, device: torch.device) -> None:
    task, loader = prepare(job)
    anchors = torch.tensor(task.job.model.anchors, device=device).view(1, -1, 1, 1)
    body = timm.create_model("resnet18", features_only=True, out_indices=(3,)).to(device)
    head = nn.Sequential(nn.Conv2d(256, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, anchors.numel(), 1)).to(device)
    network = nn.ModuleList([body, head]).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, weight_decay=1e-4, fused=True)
    jobs.before_step(task.job, 0)
    for step, batch in enumerate(loader, start=1):
        blocks, points = batch["blocks"].to(device), [heads.to(device) for (heads,) in batch["points"]]
        optimizer.zero_grad()
        logits = head(F.interpolate(body(_images(batch).to(device))[0], scale_factor=2, mode="bilinear"))
        density = (logits.softmax(dim=1) * anchors).sum(dim=1, keepdim=True)
        predicted, labelled = (maps.sum(dim=(1, 2, 3), keepdim=True) for maps in (density, blocks))
        ce = F.cross_entropy(logits, blocks[:, 0].clamp(max=anchors.numel() - 1).long(), reduction="sum") / len(blocks)
        tv = (labelled * (density / (predicted + 1e-8) - blocks / (labelled + 1e-8)).abs()).sum() / len(blocks)
        count, ot = (predicted - labelled).abs().mean(), dense_transport(density, points)
        (loss := ce + count + 0.1 * ot + 0.01 * tv).backward()
        optimizer.step()
        _log_like_the_originals([loss, ce, count, ot, tv])
        jobs.before_step(task.job, step)


def with_lightning(job: dict, seat: Seat) -> None:
    import lightning

    task, loader = prepare(job)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = segmentation_network()

        def on_train_start(self) -> None:
            jobs.before_step(task.job, 0)

        def training_step(self, batch: dict) -> torch.Tensor:
            self.log("loss", loss := cross_entropy(self.network, batch))
            return loss

        def on_train_batch_end(self, *unused) -> None:
            jobs.before_step(task.job, self.global_step)

        def configure_optimizers(self):
            return _adamw(self)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    precision = "bf16-mixed" if _is_bf16(task) else "32-true"
    lightning.Trainer(accelerator=seat.device.type, devices=1, precision=precision, max_epochs=1, **quiet).fit(
        Module(), loader
    )


def with_accelerate(job: dict, seat: Seat) -> None:
    from accelerate import Accelerator

    (task, loader), network = prepare(job), segmentation_network()
    accelerator = Accelerator(cpu=seat.device.type == "cpu", mixed_precision="bf16" if _is_bf16(task) else "no")
    network, optimizer, loader = accelerator.prepare(network, _adamw(network), loader)
    jobs.before_step(task.job, 0)
    for step, batch in enumerate(loader, start=1):
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(network, batch))
        optimizer.step()
        jobs.before_step(task.job, step)


def bare_ddp(job: dict) -> None:
    """A train_loop_per_worker with no logging and no checkpoints."""
    import ray.train.torch

    (task, loader), device = prepare(job, dist.get_world_size()), ray.train.torch.get_device()
    network = ray.train.torch.prepare_model(segmentation_network())
    optimizer = _adamw(network)
    is_restart = Path(task.job.run.storage, f"{task.job.name}.times").exists()
    dist.barrier()  # all have looked before rank 0 writes
    jobs.before_step(task.job, 0)
    for step, batch in enumerate(loader, start=1):
        optimizer.zero_grad()
        cross_entropy(network, {name: value.to(device) for name, value in batch.items()}).backward()
        optimizer.step()
        jobs.before_step(task.job, step)
        if is_restart:
            return
