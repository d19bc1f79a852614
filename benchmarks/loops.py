"""Samples a second in one process, with data loading. It needs no Ray."""

from collections.abc import Iterator
from importlib.util import find_spec

from benchmarks import baselines
from benchmarks.jobs import counting_job, ours, segmentation_job
from benchmarks.measure import RATE, Result, Setting, ratio
from benchmarks.turns import Contender, race
from raytrain_jobs.engine.hardware import native_precision


def measure(setting: Setting) -> Iterator[Result]:
    loops = {"ours": ours, "plain": baselines.plain_counting}
    rates = race(setting, {name: Contender(loop, counting_job(setting)) for name, loop in loops.items()})
    yield ratio("counting against the plain loop", rates["ours"], rates["plain"], RATE, least=1.3)

    contenders = {
        "auto": Contender(ours, segmentation_job(setting, {"precision": "auto"})),
        "plain": Contender(baselines.plain_segmentation, segmentation_job(setting)),
        "ours": Contender(ours, segmentation_job(setting)),
        "lightning": Contender(baselines.with_lightning, segmentation_job(setting)),
        "accelerate": Contender(baselines.with_accelerate, segmentation_job(setting)),
    }
    lacking = {name: f"{name} is not installed" for name in ("lightning", "accelerate") if not find_spec(name)}
    lacking |= {"auto": "this CPU has no bf16"} if native_precision(setting.device) == "fp32" else {}
    rates = race(setting, {name: contender for name, contender in contenders.items() if name not in lacking})
    for title, above, below, least in [
        ("segmentation in float32 against the plain loop", "ours", "plain", 1.1),
        ("segmentation with precision auto against the plain loop", "auto", "plain", 1.7),
        ("segmentation against Lightning", "ours", "lightning", 1.0),
        ("segmentation against Accelerate", "ours", "accelerate", 1.0),
    ]:
        if why := lacking.get(above) or lacking.get(below):
            yield Result(title, None, least, None, detail=why)
        else:
            yield ratio(title, rates[above], rates[below], RATE, least=least)
