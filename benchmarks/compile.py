"""`train.compile`. It is not run by default, since compiling takes minutes."""

from collections.abc import Iterator

from benchmarks.jobs import counting_job, ours, segmentation_job
from benchmarks.measure import RATE, Result, Setting, ratio
from benchmarks.turns import Contender, race


def measure(setting: Setting) -> Iterator[Result]:
    for name, make in (("segmentation", segmentation_job), ("counting", counting_job)):
        jobs = {flag: make(setting, {"compile": flag == "on", "precision": "auto"}) for flag in ("on", "off")}
        rates = race(setting, {flag: Contender(ours, job) for flag, job in jobs.items()})
        yield ratio(f"{name} with train.compile against without", rates["on"], rates["off"], RATE)
