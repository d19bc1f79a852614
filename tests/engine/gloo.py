"""The loop on plain Gloo processes, which start far sooner than Ray's workers."""

import os
import sys
import threading
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from raytrain_jobs.engine.loop import train
from raytrain_jobs.runtime.in_process import InProcessWorker
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.tasks import build_task


def rank_main(values, rank, world_size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size, rank)
    task = build_task(values)
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    worker = InProcessWorker(task.job.run, run, lambda event: None, threading.Event())
    worker.rank, worker.world_size = rank, world_size
    train(task, worker, run)


def rank_main_on_its_own_machine(values, rank, world_size, store):
    """The last rank cannot see the others' files, so none may use shared memory."""
    if rank == world_size - 1:
        Path.readlink = lambda path: Path("/var/log/something-else")
    rank_main(values, rank, world_size, store)
