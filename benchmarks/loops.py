"""Samples a second in one process, with data loading. It needs no Ray."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import product
from statistics import median

from benchmarks import baselines
from benchmarks.jobs import counting_job, ours, segmentation_job
from benchmarks.measure import RATE, Result, Setting, ratio
from benchmarks.turns import Contender, race
from raytrain_jobs.engine.worker import native_precision


def measure(setting: Setting) -> Iterator[Result]:
    yield from _against(setting, "counting", counting_job, "fp32", {"the plain loop": (baselines.plain_counting, 1.3)})
    for precision in ("fp32", "bf16"):
        title = f"segmentation in {precision}"
        if precision not in ("fp32", native_precision(setting.device)):
            yield Result(title, None, None, None, detail="this machine has no bf16")
            continue
        peers = {"the plain loop": (baselines.plain_segmentation, 1.1)}
        for name, loop in (("Lightning", baselines.with_lightning), ("Accelerate", baselines.with_accelerate)):
            if find_spec(name.lower()):
                peers[name] = (loop, {"fp32": 1.15, "bf16": 1.3}[precision] if name == "Lightning" else 1.0)
            else:
                yield Result(f"{title} against {name}", None, 1.0, None, detail=f"{name} is not installed")
        yield from _against(setting, title, segmentation_job, precision, peers)


def _against(setting: Setting, title: str, make_job: Callable, precision: str, peers: dict) -> Iterator[Result]:
    """`peers` have a loop and a target. Each runs with and without loader processes, and the faster counts."""
    loaders = (8, 4) if setting.device.type == "cuda" else (0, 1)
    contenders = {"ours": Contender(ours, make_job(setting, {"precision": precision}))}
    for (name, (loop, _)), count in product(peers.items(), loaders):
        job = make_job(setting, {"precision": precision}, loader_processes=count)
        contenders[f"{name} {count}"] = Contender(loop, job)
    rates = race(setting, contenders)
    for name, (_, least) in peers.items():
        count = max(loaders, key=lambda count: median(rates[f"{name} {count}"]))
        unit = f"{RATE}, with {count} loader processes"
        yield ratio(f"{title} against {name}", rates["ours"], rates[f"{name} {count}"], unit, least=least)
