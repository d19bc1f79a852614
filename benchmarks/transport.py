"""DM-Count's transport term, forward and backward: batch 8, crop 448."""

import tracemalloc
from collections.abc import Iterator

import torch
from torch.profiler import profile

from benchmarks.baselines import dense_transport
from benchmarks.measure import Result, Setting, interleave, now, ratio, summary
from raytrain_jobs.tasks.counting.config import CountLossConfig
from raytrain_jobs.tasks.counting.losses import density_loss


def _ours(density: torch.Tensor, points: list[torch.Tensor]) -> torch.Tensor:
    return density_loss(density, torch.ones_like(density), points, 8, CountLossConfig())[1]["ot_loss"]


def _gradient(term, count: int, device: torch.device) -> tuple[float, torch.Tensor]:
    draw = torch.Generator().manual_seed(0)
    density = (torch.rand(8, 1, 56, 56, generator=draw) * 2 * count / 56**2).to(device).requires_grad_()
    points = list((448 * torch.rand(8, count, 2, generator=draw)).to(device))
    started = now()
    term(density, points).backward()
    return 1000 * (now() - started), density.grad


def _peak_bytes(count: int) -> int:
    """The sum of two peaks: of torch's tensors, and of the arrays that numba and NumPy allocate."""
    with profile(profile_memory=True) as profiled:
        _gradient(_ours, count, torch.device("cpu"))
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    tracemalloc.start()
    _gradient(_ours, count, torch.device("cpu"))
    of_arrays = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return int(changes.cumsum(0).max()) + of_arrays


def measure(setting: Setting) -> Iterator[Result]:
    for count, target in ((100, 12), (1500, 25)):
        terms = {"dense": dense_transport, "ours": _ours}
        contenders = {
            name: lambda term=term, count=count: _gradient(term, count, setting.device) for name, term in terms.items()
        }
        (dense, theirs), (ours, mine) = (
            zip(*rounds[1:], strict=True) for rounds in interleave(contenders, 1 + 5 * setting.repeats).values()
        )
        yield ratio(f"transport, {count} points, against dense Sinkhorn", dense, ours, "ms", least=target)
        yield summary(
            f"transport, {count} points, relative gradient error",
            [float((mine[0] - theirs[0]).norm() / theirs[0].norm())],
            most=1e-3,
        )
    yield ratio(
        "transport memory, 4 times the points", [_peak_bytes(6000) / 2**20], [_peak_bytes(1500) / 2**20], "MiB", most=4
    )
