"""`train.compile`. It is not run by default, since compiling takes minutes."""

from collections.abc import Iterator

from benchmarks.jobs import ours, segmentation_job, step_times
from benchmarks.measure import Result, Setting, interleave, ratio, summary


def measure(setting: Setting) -> Iterator[Result]:
    ours(first := segmentation_job(setting, {"compile": True}))
    yield summary("seconds of the first compiled step", [step_times(first)[1] - step_times(first)[0]])
    contenders = {flag: lambda flag=flag: ours(segmentation_job(setting, {"compile": flag})) for flag in (True, False)}
    rates = interleave(contenders, setting.repeats)
    yield ratio("segmentation with train.compile against without", rates[True], rates[False], "samples/s")
