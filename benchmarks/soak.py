"""Kills workers at random moments, and compares the final weights with those of an unbroken run.

    python -m benchmarks.soak [--kills 7] [--seed 0]

Each task's demo job trains in exact mode: once in-process, and once on Ray, where a random worker gets
SIGKILL at random moments. When the retries of a start are used up, the run goes on with another worker count.
"""

import argparse
import importlib
import json
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

import raytrain_jobs
from raytrain_jobs.runtime.ray_cluster import local_ray
from raytrain_jobs.tasks import TASK_NAMES

STEPS = {"counting": 120, "rendering": 260, "segmentation": 120}
KILLS_A_START = 3


class Killer(threading.Thread):
    """Waits until a start has got further than the one before, then a random while, and kills a worker."""

    def __init__(self, run: Path, kills: int, draw: random.Random) -> None:
        super().__init__(daemon=True)
        self.run_folder, self.kills, self.draw = run, kills, draw
        self.killed_after: list[int] = []

    def saved_step(self) -> int:
        status = self.run_folder / "run.json"
        return json.loads(status.read_text())["step"] if status.exists() else 0

    def run(self) -> None:
        while len(self.killed_after) < self.kills:
            while self.saved_step() <= max(self.killed_after, default=0):
                time.sleep(0.02)
            time.sleep(self.draw.uniform(0, 1.5))
            workers = [process for process in psutil.Process().children(recursive=True) if _is_worker(process)]
            if workers:
                self.draw.choice(workers).kill()
                time.sleep(2)  # for the others to notice, so that no later save is theirs
                self.killed_after.append(self.saved_step())


def _is_worker(process: psutil.Process) -> bool:
    try:
        return "ray::RayTrainWorker" in " ".join(process.cmdline())
    except psutil.Error:
        return False


def soak(task: str, folder: Path, kills: int, draw: random.Random) -> dict[str, object]:
    demo = importlib.import_module(f"raytrain_jobs.tasks.{task}.demo")
    demo.write_data(folder / f"{task}-data")
    job = {"task": task, **demo.job(str(folder / f"{task}-data")), "run": {"storage": str(folder), "gpu": False}}
    size = job["train"]["batch_size"] // 4  # four micro-batches, which three workers do not divide
    recipe = ("train.exact=true", f"train.steps={STEPS[task]}", f"train.micro_batch_size={size}", "train.ema=0.9")
    unbroken = raytrain_jobs.train(job, *recipe, f"name={task}-unbroken", "run.workers=0")

    killer, worker_counts = Killer(folder / task, kills, draw), []
    killer.start()
    while True:
        worker_counts.append(draw.choice([count for count in (1, 2, 3) if [count] != worker_counts[-1:]]))
        placement = (f"run.workers={worker_counts[-1]}", f"run.retries={KILLS_A_START - 1}", "run.checkpoint_every=3")
        try:
            disturbed = raytrain_jobs.train(job, *recipe, *placement)
            break
        except raytrain_jobs.RunError as error:
            if "run.retries" not in str(error):
                raise
    expected, found = (load_file(Path(result.run, "weights/last.safetensors")) for result in (unbroken, disturbed))
    identical = all(torch.equal(tensor, found[name]) for name, tensor in expected.items())
    return {"task": task, "workers": worker_counts, "killed_after": killer.killed_after, "identical": identical}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=7, help="for each task")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder, local_ray(cpus=3):
        results = [soak(task, Path(folder), arguments.kills, draw) for task in TASK_NAMES]
    print(*map(json.dumps, results), sep="\n")
    sys.exit(not all(result["identical"] for result in results))


if __name__ == "__main__":
    main()
