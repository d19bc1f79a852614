"""Checks and times every task on this machine's GPU, on generated data, and writes one JSON result."""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu import checks, on_ray, speed
from benchmarks.gpu.workloads import NAMES, Bench
from raytrain_jobs.config.job import local_cores
from raytrain_jobs.engine.worker import describe_environment

Case = Callable[[], dict]
"""Returns its figures, and raises if it fails."""


def cases(bench: Bench) -> Iterator[tuple[str, Case]]:
    """The short form has every kind of case, and every task and field, but not in every combination."""
    some = ("segmentation", "grid") if bench.is_short else NAMES
    for name in NAMES:
        for precision in ("bf16",) if bench.is_short and name != "grid" else ("fp32", "bf16", "fp16"):
            yield f"train/{name}/{precision}", partial(checks.trains_as_on_the_cpu, bench, name, precision)
    for name in some:
        yield f"resume/{name}", partial(checks.resumes_to_the_same_bits, bench, name)
    for rasterizer in ("torch",) if bench.is_short else ("torch", "gsplat"):
        yield f"splats/{rasterizer}", partial(checks.splats_are_drawn_as_on_the_cpu, bench, rasterizer)
    yield "out-of-memory", partial(checks.runs_out_of_memory, bench)
    for name in some:
        yield f"speed/{name}", partial(speed.beside_the_plain_loop, bench, name)
    yield "two-ranks/exact", partial(checks.two_ranks_match_one, bench, exact=True)
    yield "two-ranks/ddp", partial(checks.two_ranks_match_one, bench, exact=False)
    yield "compile", partial(checks.compiles, bench)
    if find_spec("ray"):
        yield "ray/train-and-predict", partial(on_ray.trains_and_predicts, bench)
        yield "ray/drill", partial(on_ray.passes_the_drill, bench)


def run(name: str, case: Case) -> dict:
    """A case that fails does not keep the others from running."""
    started = time.monotonic()
    try:
        result = {"state": "passed", **case()}
    except checks.Unsupported as reason:
        result = {"state": "skipped", "reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        result = {"state": "failed", "error": f"{type(error).__name__}: {error}"}
    result["seconds"] = round(time.monotonic() - started, 1)
    print(f"{name}: {json.dumps(result)}", flush=True)
    return {"name": name} | result


def main(argv: Sequence[str] | None = None, in_each_rank: Callable[[], AbstractContextManager] = nullcontext) -> int:
    """`in_each_rank` is entered by the processes that it starts, which is how the tests give them a stand-in GPU."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-result.json"))
    parser.add_argument("--only", nargs="+", default=[""], metavar="CASE", help="the starts of names, as in speed/")
    parser.add_argument("--skip", nargs="+", default=[], metavar="CASE")
    parser.add_argument("--short", action="store_true", help="a few small steps a case; its timings mean nothing")
    arguments, started = parser.parse_args(argv), time.monotonic()
    if not torch.cuda.is_available():
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        fix = "run this on a machine with one, where `raytrain-jobs doctor` checks the driver"
        print(f"torch {torch.__version__}, {build}, finds no GPU; {fix}.", file=sys.stderr)
        return 2
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for exact mode, before cuBLAS first starts
    with tempfile.TemporaryDirectory(prefix="raytrain-jobs-gpu-") as folder:
        bench = Bench(Path(folder), arguments.short, in_each_rank)
        only, skip = tuple(arguments.only), tuple(arguments.skip)
        chosen = [(name, case) for name, case in cases(bench) if name.startswith(only) and not name.startswith(skip)]
        if not chosen:
            parser.error(f"no case is left; they are {', '.join(name for name, _ in cases(bench))}")
        results = [run(name, case) for name, case in chosen]
    failed = [result["name"] for result in results if result["state"] == "failed"]
    missed = [f"{result['name']}: {target}" for result in results for target in result.get("missed", [])]
    machine = {"gpus": torch.cuda.device_count(), "cuda": torch.version.cuda}
    summary = {"passed": not failed, "failed": failed, "missed": missed, "seconds": round(time.monotonic() - started)}
    environment = describe_environment(bench.device, local_cores()) | machine
    whole = summary | {"short": arguments.short, "environment": environment, "cases": results}
    arguments.out.write_text(json.dumps(whole, indent=1) + "\n")
    print(f"{json.dumps(summary)}\nThe whole result is in {arguments.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
