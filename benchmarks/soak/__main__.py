"""Trains a tiny job for each seed through random faults, and compares its end with an unbroken run's.

    python -m benchmarks.soak --seeds 0 100 [--on-ray] [--small-disk DIR]

It prints a JSON line for each seed, and then the totals. `--seeds N N+1` replays a seed: the same faults, though
those that are timed may fall a step away. docs/failures.md has the result.
"""

import argparse
import json
import multiprocessing.util
import os
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import ray

from benchmarks.measure import REPOSITORY
from benchmarks.soak.episode import Soak
from raytrain_jobs.runtime.ray_cluster import local_ray
from tests.support import FAKE_AWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 16), metavar=("FIRST", "END"))
    parser.add_argument("--on-ray", action="store_true", help="in place of plain processes that share a Gloo group")
    parser.add_argument("--faults", type=int, default=12, help="the most for a seed")
    parser.add_argument("--small-disk", type=Path, help="on a file system of 100 MB to 1 GB, which it fills up")
    arguments, folder, outcomes = parser.parse_args(), Path(tempfile.mkdtemp(prefix="soak-")), []
    (folder / "tmp").mkdir()
    multiprocessing.util.get_temp_dir()  # outside that folder, which goes first
    sys.path.append(own_tasks := str(REPOSITORY / "jobs/custom"))
    os.environ.update(RAY_TMPDIR=str(folder), TMPDIR=str(folder / "tmp"), RAYTRAIN_JOBS_CACHE=str(folder / "cache"))
    os.environ.update(PYTHONPATH=os.pathsep.join([str(REPOSITORY), own_tasks]), OMP_NUM_THREADS="1")
    os.environ.update(FAKE_AWS)
    tempfile.tempdir = None

    with ExitStack() as stack:
        if arguments.on_ray:
            stack.enter_context(local_ray(cpus=3))
            os.environ["RAY_TRAIN_ENABLE_STATE_TRACKING"] = "0"
            # Each driver is a job of its own, and gets forked workers as a submitted job gets its environment.
            workers = dict(ray.get_runtime_context().runtime_env)
            given = {key: workers[key] for key in ("py_executable",) if key in workers}
            os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": given})
        soak = Soak(folder, arguments.on_ray, arguments.faults, arguments.small_disk)
        for seed in range(*arguments.seeds):
            outcomes.append(soak.episode(seed))
            print(json.dumps(asdict(outcomes[-1])), flush=True)
    failed = [one.seed for one in outcomes if one.problems]
    kinds, moments = (Counter(fault[part] for one in outcomes for fault in one.faults) for part in (0, 1))
    print(json.dumps({"faults": kinds.total(), "kinds": kinds, "moments": moments, "failed_seeds": failed}))
    if failed:
        sys.exit(f"Their runs and logs are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
