"""Measures this package beside the loops that it replaces. docs/performance.md has the method."""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.measure import Setting
from raytrain_jobs.config.job import local_cores
from raytrain_jobs.engine.worker import describe_environment, local_device

SUITES = ("transport", "loops", "workers", "starting", "on_ray", "rendering", "memory", "prediction", "recipes")
ON_REQUEST = ("compile", "scaling", "scan", "streaming", "uploads")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=[*SUITES, *ON_REQUEST], default=SUITES)
    parser.add_argument("--repeats", type=int, default=3, help="whole runs, or five turns each")
    parser.add_argument("--camvid", type=Path, help="CamVid's folder; by default generated data of its size")
    parser.add_argument("--lego", type=Path, help="a Blender scene; by default a generated one")
    parser.add_argument("--shanghaitech", type=Path, help="its part_B, for the recipes")
    arguments, device, results = parser.parse_args(), local_device("auto"), []
    torch.set_num_threads(local_cores())
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        setting = Setting(
            Path(folder), device, arguments.repeats, arguments.camvid, arguments.lego, arguments.shanghaitech
        )
        for suite in arguments.only:
            for result in import_module(f"benchmarks.{suite}").measure(setting):
                print(result, flush=True)
                results.append(result)
    if arguments.json:
        print(
            json.dumps({"environment": describe_environment(device, local_cores()), "results": [*map(asdict, results)]})
        )
    else:
        print(*results, sep="\n")


if __name__ == "__main__":
    main()
